"""Vega's JavaScript, from the vl-convert package. Bundling it takes seconds, so the result is cached."""

from contextlib import suppress
from functools import cache
from importlib.metadata import version
from uuid import uuid4

from platformdirs import user_cache_path
lazy from vl_convert import javascript_bundle


@cache
def load_vega_bundle() -> str:
    """Return a script that sets vega, vegaLite and vegaEmbed on `window`, escaped for a <script> element."""
    path = user_cache_path("omop-topics", appauthor=False) / f"vega-{version('vl-convert-python')}.js"
    with suppress(OSError):
        return path.read_text(encoding="utf-8")
    bundle = javascript_bundle().replace("</script", r"<\/script").replace("<!--", r"<\x21--")  # type: ignore[call-arg]
    with suppress(OSError):  # The cache is optional, and the home directory may be read-only.
        path.parent.mkdir(parents=True, exist_ok=True)
        # Concurrent commands each write a file of their own.
        temporary_path = path.with_name(uuid4().hex)
        temporary_path.write_text(bundle, encoding="utf-8")
        temporary_path.replace(path)
    return bundle
