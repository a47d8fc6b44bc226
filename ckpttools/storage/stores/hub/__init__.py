"""Model repositories on the Hugging Face Hub, through huggingface_hub, which is imported on first use."""

from ckpttools.storage.stores.hub.address import advised_output, hub_address, hub_id_of, is_hub_id
from ckpttools.storage.stores.hub.source import open_hub
from ckpttools.storage.stores.hub.store import HubStore

__all__ = ["HubStore", "advised_output", "hub_address", "hub_id_of", "is_hub_id", "open_hub"]
