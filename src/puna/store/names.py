"""Model names in Ollama's grammar: `[scheme://][host/][namespace/]model[:tag]`."""

import re

from msgspec import Struct, structs

from puna.errors import RequestError

DEFAULT_HOST = "registry.ollama.ai"
V2_DEFAULT_HOST = "ollama.com"  # the alias of DEFAULT_HOST in `manifests-v2`
DEFAULT_NAMESPACE = "library"
DEFAULT_TAG = "latest"
LOCAL_SUFFIX = "local"  # Ollama's `NAME:local`, as opposed to `NAME:cloud`
DEFAULT_REVISION = "main"
HUB_HOST = "hf.co"
_HUB_LONG_HOST = "huggingface.co"

# No part can start with a dot or contain a slash, which prevents path traversal out of the manifests directory.
# Ollama limits a part to 80 characters, but a Hub repository name may have 96. `C:/a/b` is a path on a drive.
_NAME = re.compile(
    r"(?:(?P<scheme>https?)://)?"
    r"(?:(?:(?P<host>(?![A-Za-z]:/)\w[\w.:-]{0,349})/)?(?P<namespace>\w[\w-]{0,95})/)?"
    r"(?P<model>\w[\w.-]{0,95})(?::(?P<tag>\w[\w.-]{0,95}))?",
    re.ASCII,
)

# A Hub revision is stored in the tag, so that Ollama accepts the name: `REPO:Q8_0@refs/pr/1` is
# `REPO:Q8_0--rev-refs..pr..1`. Git allows no `..` in a ref, so the encoding is reversible.
_REF_COMPONENT = r"\w[\w-]*(?:\.[\w-]+)*"
_REVISION_SUFFIX = re.compile(rf"@(?!sha256[:-])({_REF_COMPONENT}(?:/{_REF_COMPONENT})*)(?=:|$)", re.ASCII)
_REVISION_TAG = re.compile(rf"(.+?)--rev-({_REF_COMPONENT}(?:\.\.{_REF_COMPONENT})*)", re.ASCII)


def is_hub_address(text: str) -> bool:
    return text.lower().removeprefix("https://").partition("/")[0] in (HUB_HOST, _HUB_LONG_HOST)


class ModelName(Struct, frozen=True, kw_only=True):
    host: str = DEFAULT_HOST
    namespace: str = DEFAULT_NAMESPACE
    model: str
    tag: str = DEFAULT_TAG
    scheme: str = "https"
    is_bare: bool = True  # written without a host, so `ORG/REPO` may also mean the Hub's repository

    @classmethod
    def match(cls, text: str) -> ModelName | None:
        """Parse `text`, or return None if it is not a valid name."""
        if text.count("@") == 1 and (revision := _REVISION_SUFFIX.search(text)):
            name = cls.match(text[: revision.start()] + text[revision.end() :])
            hub_name = name if name is None or name.is_on_hub else name.hub_alias
            return hub_name and hub_name.pin_revision(revision[1])
        prefix, _, suffix = text.rpartition(":")
        # With no other tag, `local` is kept as the tag: see `candidates`.
        name_match = _NAME.fullmatch(text) or (_NAME.fullmatch(prefix) if suffix.lower() == LOCAL_SUFFIX else None)
        if not name_match:
            return None
        fields = {part: value for part, value in name_match.groupdict().items() if value}
        if fields.get("host", "").lower() in (DEFAULT_HOST, V2_DEFAULT_HOST):
            fields["host"] = DEFAULT_HOST
        return cls(**fields, is_bare="host" not in fields)

    @classmethod
    def parse(cls, text: str) -> ModelName:
        if name := cls.match(text):
            return name
        if is_hub_address(text):
            raise RequestError(
                f"invalid model name {text[:200]!r}. Write a model on the Hub as hf.co/ORG/REPO, or as "
                "hf.co/ORG/REPO:TYPE for one of its GGUFs. Add @REVISION for a branch, a tag or a commit."
            )
        raise RequestError(
            f"invalid model name {text[:200]!r}. Write it as [host/][namespace/]model[:tag], "
            "with letters, digits, '_', '-' and '.'."
        )

    @property
    def parts(self) -> tuple[str, str, str, str]:
        return self.host, self.namespace, self.model, self.tag

    @property
    def repository(self) -> str:
        return f"{self.namespace}/{self.model}"

    @property
    def full_name(self) -> str:
        return f"{self.host}/{self.repository}:{self.tag}"

    @property
    def is_on_hub(self) -> bool:
        return self.host.lower() in (HUB_HOST, _HUB_LONG_HOST)

    @property
    def hub_alias(self) -> ModelName | None:
        """The same name at `hf.co`, for a bare `ORG/REPO` or a name at `huggingface.co`. Otherwise None."""
        is_bare_repository = self.is_bare and self.host == DEFAULT_HOST and self.namespace != DEFAULT_NAMESPACE
        if not is_bare_repository and self.host.lower() != _HUB_LONG_HOST:
            return None
        return ModelName(host=HUB_HOST, namespace=self.namespace, model=self.model, tag=self.tag)

    @property
    def candidates(self) -> list[ModelName]:
        """The names that this one can resolve to, in lookup order. `NAME:local` is `NAME`, unless that tag exists."""
        names = [self, structs.replace(self, tag=DEFAULT_TAG)] if self.tag.lower() == LOCAL_SUFFIX else [self]
        return names + [name.hub_alias for name in names if name.hub_alias]

    @property
    def variant(self) -> str:
        """The tag of a Hub name without its revision."""
        match = _REVISION_TAG.fullmatch(self.tag)
        return match[1] if match else self.tag

    @property
    def revision(self) -> str:
        """The branch, Git tag or commit of a Hub name."""
        match = _REVISION_TAG.fullmatch(self.tag)
        return match[2].replace("..", "/") if match else DEFAULT_REVISION

    def pin_revision(self, revision: str) -> ModelName | None:
        """Return this Hub name at `revision`, or None if `revision` cannot be encoded in a tag."""
        suffix = "" if revision == DEFAULT_REVISION else f"--rev-{revision.replace('/', '..')}"
        pinned = structs.replace(self, tag=self.variant + suffix)
        return pinned if pinned.revision == revision and _NAME.fullmatch(pinned.full_name) else None

    def __str__(self) -> str:
        """Return the display name, which has the tag and omits the default host and namespace."""
        if self.host.lower() != DEFAULT_HOST:
            return self.full_name
        return f"{self.model if self.namespace.lower() == DEFAULT_NAMESPACE else self.repository}:{self.tag}"
