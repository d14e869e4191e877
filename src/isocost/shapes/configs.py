"""The keys of a Hugging Face config.json: each checked as it is read, and those left unread."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from isocost.messages import shapes as messages

_EXPERT_COUNT = re.compile(r"(moe_)?(num|n)_(local_|routed_)?experts")
# Keys by which a repository's own code adds, drops or resizes weights.
_CUSTOM_WEIGHTS = re.compile(
    r"expert|(^|_)(moe|mla|mtp|nextn|mamba|ssm|lora|conv|glu|gated?|shared?|hybrid)(_|$)|bias$"
    r"|qk_?(layer_?)?norm|(sandwich|post|sub)_?(layer_?)?(norm|ln)$|_rank$|head_(dim|size)"
    r"|kv_(heads|channels)|multi_query|(ffn|intermediate|embedding)_(\w+_)?(size|dim)"
    r"|per_layer|(block|vision|audio|ffn|attn)_configs?|(layer|block)s?_(\w+_)?types?",
    re.I,
)


@dataclass(frozen=True)
class Config:
    """A config.json over its family's defaults, with each value checked as it is read."""

    settings: Mapping[str, Any]
    keys_read: set[str] = field(default_factory=set)

    def _get(self, key: str) -> Any:
        self.keys_read.add(key)
        return self.settings.get(key)

    def size(self, key: str, *, least: int = 1, if_null: int | None = None) -> int:
        size: Any = self._get(key)
        if size is None and if_null is not None:
            return if_null
        if type(size) not in (int, float) or size % 1 != 0 or size < least:
            raise messages.config_value_not_a_size(key, size, least)
        return int(size)

    def flag(self, key: str) -> bool:
        flag = self._get(key)
        if flag not in (True, False, None):
            raise messages.config_value_not_a_flag(key, flag)
        return bool(flag)

    def items(self, key: str, kind: type) -> list[Any]:
        items = self._get(key) or []
        if not isinstance(items, list) or any(type(item) is not kind for item in items):
            raise messages.config_value_not_a_list(key, items, kind.__name__)
        return items


class UnreadKeys(NamedTuple):
    custom: list[str]
    """Those from which the code that `auto_map` names may build weights."""
    experts: list[str]
    """Those that count experts."""


def unread_keys(settings: Mapping[str, Any], known: set[str]) -> UnreadKeys:
    """transformers ignores the keys that a family lacks, but a repository's own code may not."""
    unread = [
        key
        for key, value in settings.items()
        if key not in known and value and type(value) is not float
        # One expert is a dense model.
        if not (value == 1 and (_EXPERT_COUNT.fullmatch(key) or key == "num_experts_per_tok"))
    ]
    custom = list(filter(_CUSTOM_WEIGHTS.search, unread)) if settings.get("auto_map") else []
    return UnreadKeys(custom, list(filter(_EXPERT_COUNT.fullmatch, unread)))
