"""Meta's release format: `params.json`, and a `consolidated.NN.pth` for each tensor-parallel rank."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckpttools.errors import NotFoundError
from ckpttools.layouts.layout import Layout, Mending, ReadOptions, Weights
from ckpttools.layouts.mending import mend_slices
from ckpttools.layouts.single_file import read_one_slice, read_single_file
from ckpttools.log import Entry, Log
from ckpttools.models.model import Model, Origin
from ckpttools.models.trainers.megatron_arguments import llama3_scaling
from ckpttools.models.trainers.native import Native
from ckpttools.models.trainers.slices import Slices
from ckpttools.storage.catalog import Folder, folder_of
from ckpttools.storage.source import SourceFile
from ckpttools.storage.text import read_json_object
from ckpttools.tensors.lazy import Tensors
from ckpttools.tensors.many_files import read_each
from ckpttools.wording import listed

_PARAMS = "params.json"
_RANK_FILE = re.compile(r"consolidated\.(\d{1,4})\.pth")
_KNOWN_PARAMS = (
    *("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "vocab_size", "norm_eps", "sliding_window"),
    *("rope_theta", "use_scaled_rope", "rope_scaling_factor", "max_seq_len", "max_position_embeddings"),
    # The shapes show these, or they do not concern the model.
    *("multiple_of", "ffn_dim_multiplier", "hidden_dim", "max_batch_size"),
)


class _Meta(Layout):
    name = "meta"
    title = "Meta's consolidated"
    takes_key = True

    def owns(self, name: str) -> bool:
        return bool(_RANK_FILE.fullmatch(name))

    def find(self, folder: Folder) -> list[Weights]:
        files = [folder.path / name for name in folder.file_names if self.owns(name)]
        return [Weights(self, folder.path, folder, tuple(files), folder)] if files else []

    def at(self, file: SourceFile) -> Weights | None:
        if not self.owns(file.path.name) or (
            _PARAMS not in (folder := folder_of(file)) and not self.find(folder)[0].files[1:]
        ):
            return None
        return Weights(self, file.path, folder, self.find(folder)[0].files, None)

    def read(self, weights: Weights, options: ReadOptions, log: Log) -> Model:
        if (alone := read_one_slice(weights, options, log)) is not None:
            return alone
        folder = weights.folder
        paths = {int(path.name.split(".")[1]): path for path in weights.files}
        params = read_json_object(folder.file(_PARAMS)) if _PARAMS in folder else {}
        ranks = read_each(sorted(paths.items()), lambda item: read_single_file(folder.file(item[1].name), log).tensors)
        count = max(max(paths) + 1, _ranks_by_shapes(ranks[0], params))
        if absent := [f"consolidated.{rank:02d}.pth" for rank in range(count) if rank not in paths]:
            message = f"{folder.path} lacks {len(absent)} of its {count} files: {listed(absent)}."
            raise NotFoundError("missing_rank", message, "Download or copy them again.", folder.path / absent[0])
        files = tuple(paths[rank] for rank in range(count))
        tensors = Slices(ranks, files).joined(log, compare_copies=not options.trust_shards)
        files += (folder.path / _PARAMS,) if params else ()
        origin = Origin(self.name, folder.path, files, weights.home, {"world_size": count}, "Meta")
        return Model(tensors, origin, native=_form(params))

    def mend(self, weights: Weights, mending: Mending) -> bool:
        mend_slices([weights.files], mending)
        return False


META = _Meta()


def _ranks_by_shapes(tensors: Tensors, params: Mapping[str, Any]) -> int:
    """Nothing records the number of files, but the queries of all ranks make up the heads."""
    queries = tensors.get("layers.0.attention.wq.weight")
    if queries is None or len(queries.shape) != 2 or not queries.numel:
        return 1
    rows = params["head_dim"] * params["n_heads"] if params.get("head_dim") else queries.shape[1]
    return int(rows // queries.shape[0])


def _form(params: Mapping[str, Any]) -> Native:
    if type(heads := params.get("n_heads")) is not int or type(params.get("dim")) is not int:
        return Native("Meta", rotary="pairs")
    recorded = {
        "heads": heads,
        "key_value_heads": params.get("n_kv_heads") or heads,
        "head_size": params.get("head_dim") or params["dim"] // heads,
        "norm_epsilon": params.get("norm_eps", 1e-5),
        "rope_theta": float(params.get("rope_theta") or 10_000),
    } | ({"layers": params["n_layers"]} if "n_layers" in params else {})
    length = params.get("max_seq_len") or params.get("max_position_embeddings")
    assumed = {"max_positions": length or 4096, "sliding_window": params.get("sliding_window")}
    doubts = [] if length else ["the context length"]
    if not params.get("use_scaled_rope") or "rope_scaling_factor" in params:
        recorded["rope_scaling"] = (
            llama3_scaling(params["rope_scaling_factor"]) if params.get("use_scaled_rope") else None
        )
    else:  # Meta's code has the factor 8, but the configs of Llama 3.2's small models say 32.
        assumed |= {"rope_scaling": llama3_scaling(8), "max_positions": length or 131_072}
        doubts.append("RoPE's scaling factor")
    message = f"{_PARAMS} does not give {listed(doubts)}, so check {'them' if doubts[1:] else 'it'} in config.json."
    unknown = tuple(f"{key}={value}" for key, value in params.items() if value and key not in _KNOWN_PARAMS)
    remarks = (Entry("note", "unrecorded", message),) if doubts else ()
    return Native("Meta", recorded, assumed, unknown, rotary="pairs", remarks=remarks)
