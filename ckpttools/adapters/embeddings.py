"""The embedding and the head: how many rows they have, where each row comes from, and whether they are still tied."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from ckpttools.adapters.adapter import TOKEN_ROWS, Contents, Copies, Update
from ckpttools.adapters.checks import require_same_rows
from ckpttools.adapters.draft import Change, Draft
from ckpttools.adapters.sums import weighed
from ckpttools.adapters.updates import removals, rows_needed, token_indices, updated_bias, updated_weight
from ckpttools.errors import MismatchError, UnsupportedError
from ckpttools.fixes import UseOption
from ckpttools.models.config import EMBEDDING, HEAD, HEAD_BIAS, set_untied, text_config
from ckpttools.models.families.family import Family
from ckpttools.models.vocabulary import Vocabulary, no_mean_row, resize_vocabulary, with_rows
from ckpttools.tensors.lazy import LazyTensor
from ckpttools.tensors.low_rank import LowRankSum
from ckpttools.tensors.matrices import scaled
from ckpttools.tensors.stream import same_values
from ckpttools.tensors.strided import zeros
from ckpttools.wording import counted

_LAST_FEW = 8
_STACK = re.compile(r"(en|de)coder\.")
_SAVE_THEM = "put the embedding and the head in `modules_to_save`, or save with `save_embedding_layers=True`"


@dataclass(frozen=True)
class Rows:
    base: int
    trained: int
    """As many as the model had in training, as far as the adapter shows."""
    tokens: int
    """As many as the tokenizer needs; 0 without one."""

    @property
    def final(self) -> int:
        return max(self.trained, self.tokens)

    @property
    def newest_ids(self) -> range:
        """Those that the training added. Where they fit into spare rows, the tokenizer's last few."""
        end = min(self.trained, self.tokens if self.tokens > self.base else self.trained)
        if end > self.base:
            return range(self.base, end)
        end = min(self.trained, self.tokens or self.trained)
        return range(max(0, end - _LAST_FEW), end)


@dataclass
class _Side:
    """The embedding, an encoder's or a decoder's use of it, the head, or another table of tokens."""

    name: str
    copies: Copies = field(default_factory=Copies)
    update: Update | None = None

    @property
    def is_trained(self) -> bool:
        return self.copies.trained is not None or self.update is not None


@dataclass
class _Sides:
    embeddings: list[_Side]
    head: _Side
    bias: dict[str, Copies]
    tables: dict[str, _Side]

    @property
    def all(self) -> list[_Side]:
        return [*self.embeddings, self.head]


def merge_vocabulary(contents: Contents, vocabulary: Vocabulary, tokens: int, draft: Draft) -> Rows:
    """Merge what `contents` has for the embedding and the head, and take it out of `contents`."""
    sides = _claim(contents, vocabulary, draft)
    vocabulary = _as_resized(vocabulary, sides, draft)
    if _is_retied(sides, vocabulary, draft):
        _require_bare_head(sides, draft)
    base = draft.tensors[vocabulary.embeddings[0]]
    sharing = sides.all if vocabulary.is_tied else sides.embeddings
    shared = next((side.copies.shared for side in sharing if side.copies.shared), base)
    own_head_update = sides.head.update
    _pass_on_updates(sharing, draft)
    family = Family(draft.config)  # A classifier's config still says that the head, which it lacks, is tied.
    is_trained_apart = sides.head.copies.trained is not None or bool(own_head_update)
    has_head = vocabulary.head is not None or (vocabulary.is_tied and (family.has_head or is_trained_apart))
    starts = {side.name: side.copies.in_use or shared for side in sharing}
    if vocabulary.head and not vocabulary.is_tied:
        starts[sides.head.name] = sides.head.copies.in_use or draft.tensors[vocabulary.head]
    elif not (has_head or vocabulary.is_tied) and (sides.head.copies.in_use or sides.head.update):
        raise draft.absent(sides.head.name)
    starts |= {name: side.copies.in_use or draft.tensors[name] for name, side in sides.tables.items()}
    in_model = (*sides.embeddings, *([sides.head] if has_head else []), *sides.tables.values())
    active = [side for side in in_model if side.name in starts]
    trained_rows = _trained_rows(active, vocabulary, draft)
    rows = Rows(vocabulary.rows, trained_rows, tokens)
    # A table keeps its own number of rows for as long as the vocabulary does.
    steady = {starts[name] for name in sides.tables if rows.final == rows.trained == rows.base}
    _report_sources([side for side in active if starts[side.name] not in steady], starts, vocabulary, rows, draft)
    for name in (name for name in sides.tables if not starts[name].dtype.is_float):
        if starts[name].shape[0] < rows.final:
            raise no_mean_row(name, draft.base_path)

    is_resized = vocabulary.is_resizable
    resized = {s: with_rows(s, rows.trained) if is_resized and s not in steady else s for s in starts.values()}
    for side in active:
        weight, in_base = resized[starts[side.name]], draft.tensors.get(side.name, base)
        if weight.shape[1:] != in_base.shape[1:] or not (vocabulary.is_resizable or weight.shape == in_base.shape):
            raise draft.misshapen(side.name, weight.shape, in_base.shape)
        if not (draft.adapter.config.base_change and sides.head.update):
            require_same_rows(side.name, side.copies, in_base, draft)
        start = _with_token_rows(weight, side, draft)
        saved = start if start is not weight else None if starts[side.name] is in_base else starts[side.name]
        is_residual = draft.rules.base_is_residual or sides.head.copies.beneath is not None
        if vocabulary.is_tied and side in sides.embeddings and sides.head.update and not is_residual:
            # What an initialisation takes out of a tied head, it takes out of the embedding.
            taken = [] if side.copies.in_use else removals(weight, sides.head.update, draft)
            weight = LowRankSum(weight, taken) if taken else weight
        if side.update:
            weight = updated_weight(weight, side.name, side.update, draft, is_residual=is_residual)
        draft.by_name[side.name] = Change(in_base, saved, start, weighed(start, weight, draft), has_token_rows=True)
    results = {side.name: draft.by_name[side.name].result for side in active}
    used = draft.by_name[_one_embedding(sides.embeddings, results, draft)]
    embedding = used.result
    draft.by_name |= {side.name: used for side in sides.embeddings}
    draft.tensors |= dict.fromkeys(vocabulary.embeddings, embedding) | {name: results[name] for name in sides.tables}
    _merge_bias(sides, vocabulary, rows.trained, draft)
    if has_head:
        head = results[sides.head.name]
        if vocabulary.is_tied and not same_values(head, embedding):
            vocabulary = _untie(sides, head, vocabulary, draft)
        else:
            draft.by_name |= {sides.head.name: used} if vocabulary.is_tied else {}
            draft.tensors |= {vocabulary.head: draft.by_name[sides.head.name].result} if vocabulary.head else {}
    if vocabulary.is_resizable or rows.final != vocabulary.rows:
        resize_vocabulary(draft.tensors, draft.config, vocabulary, rows.final, draft.base_path)
    return rows


def require_rows_in_base(tokens: int, draft: Draft) -> None:
    """Raise if a model whose embedding was not found, and so cannot grow, has too few rows."""
    rows = text_config(draft.config).get("vocab_size")
    if type(rows) is int and tokens > rows:
        raise UnsupportedError(
            "no_embedding",
            f"The tokenizer has {tokens} tokens and {draft.base_path} has {rows} rows, but no embedding that ckpt "
            "knows how to resize.",
            UseOption("Resize it with transformers as the training did, and pass that as {}.", "base"),
            draft.base_path,
        )


def _as_resized(vocabulary: Vocabulary, sides: _Sides, draft: Draft) -> Vocabulary:
    """Stop counting a family's spare rows if the training resized, which drops them. The output gets them back."""
    spare = draft.family.spare_rows(vocabulary.embeddings[0])
    if not spare or vocabulary.rows - spare != text_config(draft.config).get("vocab_size"):
        return vocabulary
    saved = {side.name: side.copies.in_use for side in sides.all if side.name in draft.tensors}
    if all(copy is None or copy.shape == draft.tensors[name].shape for name, copy in saved.items()):
        return vocabulary
    return replace(vocabulary, rows=vocabulary.rows - spare, is_resizable=True)


def _with_token_rows(weight: LazyTensor, side: _Side, draft: Draft) -> LazyTensor:
    if side.update is None or TOKEN_ROWS not in side.update.parts:
        return weight
    rows = replace(side.update, parts={TOKEN_ROWS: side.update.parts[TOKEN_ROWS]})
    return updated_weight(weight, side.name, rows, draft, is_residual=True)


def _claim(contents: Contents, vocabulary: Vocabulary, draft: Draft) -> _Sides:
    embeddings = {name: _Side(name) for name in vocabulary.embeddings}
    sides = _Sides([], _Side(vocabulary.head or ""), {}, {name: _Side(name) for name in vocabulary.tables})
    is_seq2seq = bool(draft.config.get("is_encoder_decoder")) or vocabulary.embeddings[0].endswith("shared.weight")

    def side_of(name: str) -> _Side | None:
        found = draft.names.find(name)
        if found in embeddings or (found is None and is_seq2seq and EMBEDDING.fullmatch(name)):
            return embeddings.setdefault(found or name, _Side(found or name))
        if found == vocabulary.head and (found or HEAD.fullmatch(name)):
            sides.head.name = found or _head_name(name, vocabulary, draft)
            return sides.head
        return sides.tables.get(found or name)

    for name in list(contents.copies):
        if side := side_of(name):
            side.copies = contents.copies.pop(name)
        elif (found := draft.names.find(name)) in vocabulary.biases or (
            vocabulary.biases and found is None and HEAD_BIAS.fullmatch(name)
        ):
            sides.bias[name] = contents.copies.pop(name)
    for update in list(contents.updates):
        if side := side_of(f"{update.module}.weight"):
            side.update = replace(update, parts=update.parts | (side.update.parts if side.update else {}))
            contents.updates.remove(update)
    uses = [copy for copy, source in draft.family.ties.items() if draft.names.find(source) in vocabulary.embeddings]
    for name in filter(EMBEDDING.fullmatch, uses if is_seq2seq else ()):
        side_of(name)
    if is_seq2seq and vocabulary.embeddings[0].endswith("shared.weight"):
        prefix = vocabulary.embeddings[0].removesuffix("shared.weight")
        for stack in ("encoder", "decoder"):
            if not any(f"{stack}.embed_tokens" in name for name in embeddings):
                side_of(f"{prefix}{stack}.embed_tokens.weight")
    sides.embeddings = list(embeddings.values())
    # PEFT takes a head that it ties to a trained embedding out of the config's `modules_to_save`.
    head, trained = sides.head.copies, sides.embeddings[0].copies.trained
    if (
        head.plain
        and trained
        and draft.adapter.config.fields.get("ensure_weight_tying")
        and same_values(head.plain, trained)
    ):
        head.trained, head.plain = head.plain, None
    sides.head.name = sides.head.name or _head_name("lm_head.weight", vocabulary, draft)
    return sides


def _head_name(in_adapter: str, vocabulary: Vocabulary, draft: Draft) -> str:
    """Return what files of this family call a head that the base leaves out."""
    if vocabulary.biases and vocabulary.biases[0].endswith("predictions.bias"):
        return vocabulary.biases[0].removesuffix("bias") + "decoder.weight"
    if vocabulary.embeddings[0].endswith("embed_in.weight"):
        return "embed_out.weight"
    if in_adapter == "lm_head.weight" and vocabulary.biases:
        is_nested = "lm_head.dense.weight" in draft.tensors
        return "lm_head.decoder.weight" if is_nested else vocabulary.biases[0].removesuffix("bias") + "weight"
    return "proj_out.weight" if draft.config.get("model_type") == "whisper" else in_adapter


def _pass_on_updates(sharing: list[_Side], draft: Draft) -> None:
    """Give tied modules what a file may omit: each other's trainable tokens, or under `ensure_weight_tying` all."""
    source = next((side for side in sharing if side.is_trained), None)
    if source is None:
        return
    for side in (side for side in sharing if not side.is_trained):
        if draft.adapter.config.kept_tied:
            side.copies, side.update = source.copies, source.update
    # Trainable tokens pass from the embedding to the rest, also beneath a LoRA, and never back from the head.
    inputs = (side.update for side in sharing if not HEAD.fullmatch(side.name))
    embedding = next((update for update in inputs if update and TOKEN_ROWS in update.parts), None)
    if embedding is None:
        return
    for side in (side for side in sharing if side.copies.trained is None):
        parts = {TOKEN_ROWS: embedding.parts[TOKEN_ROWS]}
        side.update = (
            replace(side.update, parts=parts | side.update.parts) if side.update else replace(embedding, parts=parts)
        )


def _trained_rows(sides: list[_Side], vocabulary: Vocabulary, draft: Draft) -> int:
    sizes = {side.name: copy.shape[0] for side in sides if (copy := side.copies.in_use) and copy.shape}
    sizes |= {side.name: rows for side in sides if side.update and (rows := rows_needed(side.update, draft))}
    if not vocabulary.is_resizable:
        return vocabulary.rows
    for name in vocabulary.tables:
        if sizes.get(name) == draft.tensors[name].shape[0] != vocabulary.rows:
            del sizes[name]
    if len(set(sizes.values())) > 1:
        path, found = draft.adapter.model.path, " but ".join(f"{n} rows for {name}" for name, n in sizes.items())
        fix = "Resize with `resize_token_embeddings` in training, which changes the embedding and the head together."
        raise MismatchError("uneven_vocabulary", f"The adapter in {path} has {found}.", fix, path)
    beyond = (index + 1 for side in sides if side.update for index in token_indices(side.update, draft))
    return next(iter(sizes.values()), None) or max([vocabulary.rows, *beyond])


def _report_sources(
    sides: list[_Side], starts: dict[str, LazyTensor], vocabulary: Vocabulary, rows: Rows, draft: Draft
) -> None:
    tokens = rows.tokens
    if rows.final != vocabulary.rows:
        verb = "grows" if rows.final > vocabulary.rows else "shrinks"
        draft.log.note(f"The vocabulary {verb} from {vocabulary.rows} to {rows.final} rows.")
    if not vocabulary.is_resizable:
        return
    # A size that is a multiple of 8 may be padding alone.
    if rows.trained > vocabulary.rows >= tokens > 0 and rows.trained % 8:
        draft.log.warn(
            f"The adapter has {rows.trained} rows, but the tokenizer has only {tokens} tokens.",
            UseOption("If the training added tokens, pass {} the one that it saved.", "tokenizer"),
        )
    # Rows past a tokenizer that explains the growth are padding, which no text reaches.
    reachable = tokens if tokens > vocabulary.rows or rows.trained % 8 == 0 < tokens else rows.final
    unsaved: dict[str, set[int]] = {}
    for side in sides:
        replaced = token_indices(side.update, draft) if side.update else ()
        if ids := set(range(min(starts[side.name].shape[0], rows.trained), reachable)).difference(replaced):
            part = "head" if HEAD.fullmatch(side.name) or side.name == vocabulary.head else "embedding"
            unsaved[side.name if side.name in vocabulary.tables else part] = ids
    if not unsaved:
        return
    ids, path = set.union(*unsaved.values()), draft.adapter.model.path
    problem = (
        f"The model needs {reachable} rows and the base has {vocabulary.rows}, but nobody saved the rows of "
        f"{counted(len(ids), 'token')} (from id {min(ids)}) in the {' and the '.join(unsaved)}"
    )
    remedy = "put it in `modules_to_save` too" if unsaved.keys() <= set(vocabulary.tables) else _SAVE_THEM
    if draft.rules.require_trained_rows:
        fix = UseOption(f"Train again and {remedy}. Without {{}} they get the mean row.", "require_trained_rows")
        raise MismatchError("untrained_rows", f"{problem}: they are not in {path}.", fix, path)
    draft.log.warn(
        f"{problem}. They are filled with the mean row and are untrained, so text with those tokens may come out "
        f"wrong. Next time, {remedy}."
    )


def _one_embedding(sides: list[_Side], results: dict[str, LazyTensor], draft: Draft) -> str:
    """Name the embedding in use. An encoder-decoder reads each stack's own module, and never `shared`."""
    used = [side for side in sides if _STACK.search(side.name)] or sides
    first, path = results[used[0].name], draft.adapter.model.path
    if not all(same_values(first, results[side.name]) for side in used[1:]):
        message = f"The adapter in {path} trained the encoder's and the decoder's embedding apart; a model has one."
        fix = "Keep it as an adapter, or train with `ensure_weight_tying=True`."
        raise UnsupportedError("unmergeable", message, fix, path)
    if idle := [s.name for s in sides if s.is_trained and s not in used and not any(u.is_trained for u in used)]:
        draft.log.warn(f"The adapter's {idle[0]} is left out: the model reads each stack's embed_tokens instead.")
    return used[0].name


def _is_retied(sides: _Sides, vocabulary: Vocabulary, draft: Draft) -> bool:
    """True if PEFT tied the head to an embedding in `modules_to_save`, by replacing it with a bare matrix."""
    return vocabulary.is_tied and draft.adapter.config.kept_tied and sides.embeddings[0].copies.trained is not None


def _require_bare_head(sides: _Sides, draft: Draft) -> None:
    """Raise if the family's head has a table that the training's head lacked, such as Dory's scale of each logit."""
    module, path = sides.head.name.removesuffix("weight"), draft.adapter.model.path
    if lost := [name for name in sides.tables if name.startswith(module)]:
        message = f"Under ensure_weight_tying, PEFT trained the adapter in {path} with a head that lacks {lost[0]}."
        raise UnsupportedError("unmergeable", message, "Keep it as an adapter, or train without that setting.", path)


def _merge_bias(sides: _Sides, vocabulary: Vocabulary, rows: int, draft: Draft) -> None:
    """Merge the head's bias. BERT lists it under two names, and the head's own is the one in use."""
    own = sides.head.name.removesuffix("weight") + "bias"
    stored = [copies.in_use for _, copies in sorted(sides.bias.items(), key=lambda item: item[0] != own)]
    bias = next(filter(None, stored), None) or next((draft.tensors[name] for name in vocabulary.biases), None)
    bias = bias and with_rows(bias, rows)
    is_retied = _is_retied(sides, vocabulary, draft)
    if bias and is_retied and own in vocabulary.biases:
        bias = zeros(bias.dtype, rows)
        draft.log.note(f"Under ensure_weight_tying the head was trained without its bias, so {own} is zero.")
    result = updated_bias(bias, sides.head.update, draft) if sides.head.update else bias
    if bias and result and vocabulary.biases:
        original, saved = draft.tensors[vocabulary.biases[0]], bias if any(stored) or is_retied else None
        change = Change(original, saved, bias, weighed(bias, result, draft), has_token_rows=True)
        draft.by_name |= dict.fromkeys([*vocabulary.biases, own], change)
        draft.tensors |= dict.fromkeys(vocabulary.biases, change.result)


def _untie(sides: _Sides, head: LazyTensor, vocabulary: Vocabulary, draft: Draft) -> Vocabulary:
    """Give the head its own weight. The flag governs every tie, so all names that the files left out are written."""
    config, name = draft.config, sides.head.name
    if config.get("model_type") == "t5" and config.get("scale_decoder_outputs", True):
        # T5 scales its head's input only while it is tied.
        head, config["scale_decoder_outputs"] = scaled(head, config.get("d_model", 512) ** -0.5), False
        draft.by_name[name] = Change(None, head, head, head, has_token_rows=True)
    set_untied(config)
    embeddings = [side.name for side in sides.embeddings]
    biases = (
        list(dict.fromkeys([*vocabulary.biases, name.removesuffix("weight") + "bias"])) if vocabulary.biases else []
    )
    draft.tensors |= dict.fromkeys(embeddings, draft.tensors[vocabulary.embeddings[0]])
    draft.tensors[name] = head
    for bias in biases:
        draft.tensors[bias] = draft.tensors[vocabulary.biases[0]]
    draft.log.note("Training made the head differ from the embedding, so they are no longer tied.")
    return replace(vocabulary, embeddings=embeddings, head=name, biases=biases, is_tied=False)
