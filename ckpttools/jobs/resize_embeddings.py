"""`ckpt resize-embeddings`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckpttools.errors import UsageError
from ckpttools.jobs.job import running
from ckpttools.jobs.options import WriteOptions, folder_output, hub_options, output_path, output_settings
from ckpttools.jobs.writing import WriteResult, writing
from ckpttools.models.model import Model
from ckpttools.models.quantised.dequantise import for_casting
from ckpttools.models.resize import resized, with_tokens
from ckpttools.models.text_encoders import with_text_encoders
from ckpttools.storage.address import StrPath

if TYPE_CHECKING:
    from typing_extensions import Unpack


def resize_embeddings(
    model: StrPath,
    output: StrPath,
    *,
    tokenizer: StrPath | None = None,
    add_tokens: Sequence[str] = (),
    special: bool = False,
    vocab_size: int | None = None,
    pad_to_multiple_of: int | None = None,
    **options: Unpack[WriteOptions],
) -> WriteResult:
    """Give a model's embedding, head and head bias a row for every token. New rows are the mean of the old ones.

    Args:
        model: A folder or Hub id.
        output: The folder to write.
        tokenizer: The folder or Hub id of the tokenizer to fit the model to, in place of its own.
        add_tokens: Tokens to add to the tokenizer.
        special: Mark the added tokens as special, which decoding can skip.
        vocab_size: Exactly this many rows, even if that is fewer. Otherwise spare rows stay.
        pad_to_multiple_of: Round the number of rows up to a multiple of this.
        **options: See `WriteOptions`.

    Raises:
        CkptError: And then there is no output.
    """
    settings = output_settings(options)
    tokens = [add_tokens] if isinstance(add_tokens, str) else list(add_tokens)
    if tokenizer is None and not tokens and vocab_size is None and pad_to_multiple_of is None:
        fix = "Pass `--tokenizer`, `--add-token`, `--vocab-size` or `--pad-to-multiple-of`."
        raise UsageError("Nothing says what the new size is.", fix)
    if any(number is not None and number < 1 for number in (vocab_size, pad_to_multiple_of)):
        raise UsageError("A size must be at least 1.", "Check `--vocab-size` and `--pad-to-multiple-of`.")
    if vocab_size is not None and vocab_size % (pad_to_multiple_of or 1):
        raise UsageError(f"{vocab_size} rows are no multiple of {pad_to_multiple_of}.", "Leave out one of the sizes.")
    if "" in tokens:
        raise UsageError("A token cannot be empty.", "Check the quoting after `--add-token`.")
    target = folder_output(output_path(output))
    with running(resize_embeddings, hub_options(options)) as job, writing(job, target, options) as out:
        source, newer = out.whole_model(model), None if tokenizer is None else out.tokenizer(tokenizer)

        def resize(text: Model) -> Model:
            text = for_casting(text, text, job.log) if settings.dtype else text
            files, ids = with_tokens(text, newer, tokens, job.log, special=special)
            return resized(text, files, ids, vocab_size, pad_to_multiple_of or 1, job.log, is_new=bool(newer))

        if source.parts and not source.tensors:
            is_one = newer is not None or vocab_size is not None
            return out.write(with_text_encoders(source, resize, must_be_one=is_one))
        return out.write(resize(source))
