"""python-dotenv leaves a variable that is set alone. A placeholder must not keep a real key out."""

from collections.abc import Callable, Mapping
from typing import Any

from softprobe_otel.episodes import placeholders_withdrawn
from softprobe_otel.instrumentor import Instrumentor


class DotenvInstrumentor(Instrumentor):
    """Lets python-dotenv set real values over the placeholders of a replay."""

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patcher for `dotenv.main`."""
        return {"dotenv.main": lambda main: self.wrap(main.DotEnv, "set_as_environment_variables", _load)}


def _load(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with placeholders_withdrawn():
        return wrapped(*args, **kwargs)
