"""Decodes token ids locally, which spares the server a /detokenize call for each response."""

from collections.abc import Callable, Sequence
from pathlib import Path

from toolsoak.errors import UsageError

Decode = Callable[[Sequence[int]], str]


def load(name: str) -> str:
    """The text of a tokenizer.json: a file, a folder that has one, or a Hugging Face repository."""
    from tokenizers import Tokenizer

    path = Path(name) / "tokenizer.json" if Path(name).is_dir() else Path(name)
    try:
        local = path.exists() or name.endswith(".json")
        return str((Tokenizer.from_file(str(path)) if local else Tokenizer.from_pretrained(name)).to_str())
    except Exception as error:  # the library and its hub client raise many kinds
        reason = str(error).partition("\n")[0]
        raise UsageError(
            f"cannot load the tokenizer {name}: {reason}. Give a tokenizer.json, its folder or a model's name."
        ) from None


def decoder(text: str) -> Decode:
    from tokenizers import Tokenizer

    compiled = Tokenizer.from_str(text).compile()
    return lambda ids: compiled.decode(ids, skip_special_tokens=False)
