"""The options of `generate` and `load`.

Each is declared once, here. Keyword arguments, flags, settings, batch lines and the server's requests are all checked
against that declaration, so they refuse a value in the same words.
"""

from __future__ import annotations

import difflib
import math
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache, cached_property
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, get_args, get_origin, get_type_hints

from ds4mlx.config import MAX_DECODE_TOKENS
from ds4mlx.errors import InputError
from ds4mlx.files import as_path

if TYPE_CHECKING:
    from pydantic import TypeAdapter

EFFORTS = {"minimal": 50, "low": 50, "medium": 75, "high": 75, "xhigh": 75, "max": 100}
SWITCHES = {"on": True, "true": True, "off": False, "false": False}

Drafting = Literal["auto"] | bool

_MAX_BIAS = 1e4  # more would do no more, and would round the logits away


@dataclass(frozen=True)
class Option:
    """One option: its type, its bounds and how to describe it."""

    name: str
    type: Any
    default: Any
    help: str
    metavar: str | None = None  # names the flag's value; a switch has none
    is_flag: bool = True  # False if only programs can set it
    aliases: tuple[str, ...] = ()  # other spellings of the flag
    minimum: float = -math.inf
    maximum: float = math.inf
    description: str | None = None  # of the values that it takes, where the type and the bounds do not say it well
    normalize: Callable[[Any], Any] | None = None  # turns a caller's value into one of `type`
    from_text: Callable[[str], Any] | None = None  # reads what a user typed, where `type` does not say how

    @property
    def is_switch(self) -> bool:
        return self.is_flag and self.metavar is None

    @property
    def is_list(self) -> bool:
        return get_origin(self.type) is tuple

    @property
    def takes(self) -> str:
        """The values that it takes, in words."""
        if self.description:
            return self.description
        if get_origin(self.type) is Literal:
            return f"one of {', '.join(get_args(self.type))}"
        nouns = {bool: "true or false", int: "a whole number", float: "a number"}
        noun = nouns.get(self._first_type, "a string")
        if self.maximum < math.inf:
            return f"{noun} from {self.minimum} to {self.maximum}"
        if self.minimum > -math.inf:
            return f"{noun} from {self.minimum} up"
        return noun

    def check(self, given: Any) -> Any:
        """The value in its declared type. Raises InputError if the option does not take it."""
        try:
            value = _python_scalar(given)
            if self.normalize:
                value = self.normalize(value)
            value = self._adapter.validate_python(value, strict=True)
            is_number = type(value) in (int, float)
            if is_number and not (self.minimum <= value <= self.maximum and abs(value) != math.inf):
                raise ValueError(value)
        except (ValueError, TypeError, OverflowError):
            raise self._refusal(given) from None
        return value

    def parse(self, text: str) -> Any:
        """The checked value that a user means by `text`, in a flag, a chat command or a table's cell."""
        readers: dict[Any, Callable[[str], Any]] = {bool: _switch, int: parse_count, float: float}
        read = self.from_text or readers.get(self._first_type, str)
        try:
            return self.check(read(text))
        except (ValueError, KeyError):
            raise self._refusal(text) from None

    @property
    def _first_type(self) -> Any:
        """The type, or the first member of a union."""
        return next(iter(get_args(self.type)), self.type)

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        from pydantic import TypeAdapter  # it takes a fifth of a second to import, which `--help` should not

        return TypeAdapter(self.type)

    def _refusal(self, value: Any) -> InputError:
        return InputError(f"{self.name} must be {self.takes}, not {value!r:.80}.")


def option(default: Any, help: str, metavar: str | None = None, **details: Any) -> Any:
    """A field of an options class. `details` are the other fields of `Option`."""
    return field(default=default, metadata={"help": help, "metavar": metavar, **details})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of an options class, whose instances hold only checked values."""

    def __post_init__(self) -> None:
        for name, declared in self.declared().items():
            value = getattr(self, name)
            if value is not declared.default:
                object.__setattr__(self, name, declared.check(value))

    @classmethod
    @cache
    def declared(cls) -> dict[str, Option]:
        """Each option, by name."""
        types = get_type_hints(cls)
        return {each.name: Option(each.name, types[each.name], each.default, **each.metadata) for each in fields(cls)}

    @classmethod
    def of(cls, values: Self | Mapping[str, Any]) -> Self:
        """The options that a caller has given by name. Raises InputError for a wrong name or value."""
        if not isinstance(values, Mapping):
            return values
        for name in values:
            if name not in cls.declared():
                similar = difflib.get_close_matches(str(name), cls.declared(), n=1)
                hint = f" Did you mean {similar[0]}?" if similar else ""
                raise InputError(f"There is no option called {name!r:.80}.{hint}")
        return cls(**values)

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults, by name."""
        given = {}
        for name, declared in self.declared().items():
            value = getattr(self, name)
            if type(value) is not type(declared.default) or value != declared.default:  # an effort of 1 is not True
                given[name] = value
        return given


def parse_count(text: str) -> int:
    """A count such as 4096, 4,096, 32K or 0.5M. K is 1,024, as in the names of context lengths."""
    count = text.strip().upper()
    if scaled := re.fullmatch(r"(\d{1,9}\.?\d*|\.\d+) ?([KM])", count):
        unit = 1 << 10 if scaled[2] == "K" else 1 << 20
        return int(float(scaled[1]) * unit)
    return int(re.sub(r",(?=\d{3})", "", count))  # any other comma may be a decimal one


def _python_scalar(value: Any) -> Any:
    """A number of numpy's or MLX's as Python's own, and any other value as it is."""
    return value.item() if getattr(value, "shape", None) == () else value


def _switch(text: str) -> bool:
    return SWITCHES[text.strip().lower()]


def _effort(value: Any) -> Any:
    """A level such as "low" as its number, and any other value as it is."""
    levels = {"none": False, **SWITCHES, **EFFORTS}
    return levels.get(value.lower(), value) if isinstance(value, str) else value


def _effort_from_text(text: str) -> Any:
    return int(text) if text.strip().isdecimal() else text.strip()


def _drafting_from_text(text: str) -> Drafting:
    return "auto" if text.strip().lower() == "auto" else _switch(text)


def _above_zero(value: Any) -> Any:
    if value <= 0:
        raise ValueError(value)
    return value


def _stop_strings(stop: Any) -> tuple[str, ...]:
    if stop is None:
        return ()
    stops = (stop,) if isinstance(stop, str) else tuple(stop)
    if isinstance(stop, Mapping) or "" in stops:
        raise ValueError(stop)
    return stops


def _logit_bias(bias: Any) -> dict[int, float] | None:
    """The biases by token id. An id may be a string of digits, as JSON has no other keys."""
    if not isinstance(bias, Mapping):
        return bias
    for token, value in bias.items():
        if not str(token).isdecimal() or isinstance(value, bool) or not isinstance(value, Real) or value != value:
            raise ValueError(token)
    return {int(token): float(min(max(value, -_MAX_BIAS), _MAX_BIAS)) for token, value in bias.items()}


def _attachments(sources: Any) -> Any:
    """An iterator, such as a glob, as a list that every prompt of a batch can read, and an empty list as None."""
    is_iterator = hasattr(sources, "__next__") and not hasattr(sources, "read")
    if is_iterator or isinstance(sources, list | tuple):
        return list(sources) or None
    return sources


def _optional_path(path: Any) -> Path | None:
    return None if path is None else as_path(path).absolute()


def _paths(paths: Any) -> tuple[Path, ...]:
    if isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable):
        paths = [paths]
    return tuple(as_path(path).absolute() for path in paths)


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(Options):
    """How to build a prompt, and how to sample the reply to it."""

    # The reply's length
    max_tokens: int | None = option(None, "the longest reply, reasoning included", "TOKENS", minimum=1)
    min_tokens: int = option(0, "the reply cannot end before this many tokens", is_flag=False, minimum=0)
    ignore_eos: bool = option(False, "the model cannot end the reply", is_flag=False)
    stop: tuple[str, ...] = option(
        (),
        "end the answer before this text; may be repeated",
        "TEXT",
        description="a string or a list of strings, none of them empty",
        normalize=_stop_strings,
        from_text=shlex.split,
    )

    # Sampling. Penalties and biases apply first, then the grammar, the temperature, top-k, top-p and min-p.
    temperature: float = option(1.0, "0 always takes the likeliest token", "T", aliases=("temp",), minimum=0)
    top_p: float = option(1.0, "keep the likeliest tokens that add up to P", "P", minimum=0, maximum=1)
    top_k: int = option(0, "keep the K likeliest tokens, or all if K is 0", "K", minimum=0)
    min_p: float = option(0.0, "drop tokens below P times the likeliest", "P", minimum=0, maximum=1)
    seed: int | None = option(None, "makes a reply repeatable", "N")
    repetition_penalty: float = option(
        1.0, "above 1 discourages earlier tokens", "X", description="a number above 0", normalize=_above_zero
    )
    repetition_context_size: int | None = option(
        None, "how many of the latest tokens that penalty covers, if not all", "TOKENS", minimum=0
    )
    presence_penalty: float = option(0.0, "taken from the logit of each token that the reply has used", "X")
    frequency_penalty: float = option(0.0, "taken from a token's logit for each time that the reply has used it", "X")
    logit_bias: dict[int, float] | None = option(
        None,
        "numbers to add to the logits, by token id",
        is_flag=False,
        description="a mapping from token ids to numbers",
        normalize=_logit_bias,
    )
    draft: Drafting = option(
        "auto",
        "always or never speculate with DSpark; by default, whenever that is faster",
        description="auto, true or false",
        from_text=_drafting_from_text,
    )

    # Log probabilities
    logprobs: int | None = option(
        None, "report each token's log probability, with this many alternatives", is_flag=False, minimum=0, maximum=20
    )
    prompt_logprobs: int | None = option(
        None, "the same for the prompt, all of which is then run afresh", is_flag=False, minimum=0, maximum=20
    )

    # Reasoning
    think: bool | int = option(
        True,
        "reason before answering",
        minimum=1,
        maximum=100,
        description="true, false, low, high, max or an effort from 1 to 100",
        normalize=_effort,
        from_text=_effort_from_text,
    )
    think_budget: int | None = option(None, "close the reasoning after this many tokens", "TOKENS", minimum=0)

    # The prompt. Attachments, schemas and tools are checked by the code that reads them.
    system: str | None = option(None, "a system prompt, for a prompt that is a string", is_flag=False)
    images: Any = option(None, "images for a prompt that is a string", is_flag=False, normalize=_attachments)
    files: Any = option(None, "files or folders for a prompt that is a string", is_flag=False, normalize=_attachments)
    schema: Any = option(None, "a JSON schema or a pydantic class that the answer must fit", is_flag=False)
    tools: Any = option(None, "OpenAI-style function definitions", is_flag=False)
    tool_choice: Any = option("auto", "auto, none, required or a tool's name", is_flag=False)
    parallel_tool_calls: bool = option(True, "whether a reply may make several calls", is_flag=False)

    # The prefix cache
    cache_salt: str | None = option(None, "only requests with the same salt share cached prefixes", is_flag=False)
    cache_tag: str | None = option(None, "a name by which the prefixes on disk can be deleted", is_flag=False)

    @property
    def is_repeatable(self) -> bool:
        """Whether the reply is seeded or greedy, and so must depend on nothing but its prompt."""
        is_greedy = self.temperature == 0 or self.top_k == 1 or self.top_p == 0 or self.min_p == 1
        return is_greedy or self.seed is not None


_SIZE = "a size such as 96GB or 96GiB, or a number of bytes"


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Options):
    """How to load a model."""

    memory: str | int | float | None = option(
        None, "a budget, such as 96GB or 96GiB; by default, what the machine can give", "SIZE", description=_SIZE
    )
    context: int | None = option(None, "the longest sequence to plan for, such as 8192 or 128K", "TOKENS", minimum=1)
    expert_slots: int | None = option(
        None, "stream experts through a cache of N; by default, the plan decides", "N", minimum=1
    )
    prefill_chunk: int | None = option(
        None,
        "how much of a prompt goes through a layer at once; by default, the plan decides",
        "TOKENS",
        minimum=1,
        maximum=8192,
    )
    max_sequences: int | None = option(
        None,
        f"how many replies run at once; by default {MAX_DECODE_TOKENS}, or as many as a small expert cache serves",
        "N",
        minimum=1,
        maximum=MAX_DECODE_TOKENS,
    )
    mirrors: tuple[Path, ...] = option(
        (),
        "a copy of the model on another disk, to share the reads of streamed experts; may be repeated",
        "FOLDER",
        aliases=("mirror",),
        description="a path or a list of paths",
        normalize=_paths,
    )
    page_cache: bool = option(True, "read streamed experts through the system's file cache")
    remember_experts: bool = option(True, "record which experts were used, for the next warm start", is_flag=False)
    wire: bool = option(
        True, "keep the weights and the expert cache in physical memory, which decoding needs for speed"
    )
    dtype: Literal["bfloat16", "float32"] = option("bfloat16", "of the activations: bfloat16 or float32", "DTYPE")
    kernels: Literal["auto", "metal", "ops"] = option(
        "auto", "auto: the Metal kernels that pass their self-check; metal: all, unchecked; ops: none", "WHICH"
    )
    exact: bool = option(
        True, "run plain MLX operations a row at a time, so that drafting and batching change no reply"
    )
    cache_dir: Path | None = option(
        None, "keep prompt prefixes on disk here", "FOLDER", description="a path", normalize=_optional_path
    )
    cache_size: str | int | float = option(
        "10GB", "the most that those prefixes may take, or 0 for none", "SIZE", description=_SIZE
    )
