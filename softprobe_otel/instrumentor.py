"""The public API for instrumentors. docs/architecture.md shows how to write one."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, ModuleType
from typing import Any

import wrapt

from softprobe_otel._util.locks import ForkSafeLock, LockRank
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.episodes import context
from softprobe_otel.episodes.call_site import call_site
from softprobe_otel.episodes.calls import Answer, Call, end_for
from softprobe_otel.episodes.context import current_episode
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.observer import Observer
from softprobe_otel.episodes.turns import Live, Served
from softprobe_otel.errors import RecordingError
from softprobe_otel.serialization.exceptions import dump_exception, load_exception
from softprobe_otel.tape.format import Category, Entry
from softprobe_otel.tape.spool import Spool

__all__ = [
    "Answer",
    "Call",
    "Category",
    "Entry",
    "Episode",
    "Function",
    "Instrumentor",
    "Live",
    "Observer",
    "Served",
    "Spool",
    "Wrapper",
    "call_site",
    "current_episode",
    "dump_exception",
    "end_for",
    "load_exception",
    "require",
    "unobserved",
]

Function = Callable[..., Any]
Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]  # wrapped, instance, args, kwargs


class _Bound(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    """It is pickled and copied as a method is, which wrapt refuses."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._self_instance is None:
            return self._self_parent.__reduce_ex__(protocol)
        return getattr, (self._self_instance, self.__name__)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        import copy

        instance = self._self_instance
        return self if instance is None else getattr(copy.deepcopy(instance, memo), self.__name__)


class _Function(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """It is pickled and copied by name, as a function is."""

    __bound_function_wrapper__ = _Bound
    _self_place: tuple[Any, str]

    def __reduce_ex__(self, _: Any) -> Any:
        import pkgutil

        owner, name = self._self_place
        if isinstance(owner, ModuleType):
            return pkgutil.resolve_name, (f"{owner.__name__}:{name}",)
        return getattr, (getattr(owner, "_kind", owner), name)  # as `Unlocked` has it

    def __deepcopy__(self, _: Any = None) -> Any:
        return self

    __copy__ = __deepcopy__


class _Builtin(_Function):
    """A built-in function or a class, which does not become a method where it is a class attribute."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self


class _Method(_Function):
    """`mock.patch` takes a method from its class's dictionary, unbound, and a mock then calls it with the instance."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        instance = args[0] if args else kwargs.pop("self")
        return self.__get__(instance, type(instance))(*args[1:], **kwargs)


class Instrumentor:
    """Patches a library once the program has imported it, and removes exactly its own patches."""

    _lock = ForkSafeLock(LockRank.PATCHES)

    def __init__(self) -> None:
        self._active = False
        self._awaited: set[str] = set()
        self._patched: set[str] = set()
        self._undo = contextlib.ExitStack()

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return, for each module's name, a function that is given the module and patches it."""
        raise NotImplementedError

    def attached_to(self, episode: Episode) -> contextlib.AbstractContextManager[object]:
        """Return a context manager that is entered for as long as an episode uses this instrumentor."""
        return contextlib.nullcontext()

    def wrap(self, target: Any, name: str, wrapper: Wrapper) -> None:
        """Replace `target.name` until the instrumentor is switched off.

        Each call goes to `wrapper(wrapped, instance, args, kwargs)`.
        """

        def wrapping(original: Any, *_: Any) -> Any:
            is_method = isinstance(target, type) and inspect.isfunction(original)
            is_builtin = isinstance(target, ModuleType) and isinstance(original, BuiltinFunctionType | type)
            wrapped = (_Method if is_method else _Builtin if is_builtin else _Function)(original, wrapper)
            wrapped._self_place = target, name
            return wrapped

        handle = wrapt.wrap_object(target, name, wrapping)
        self.on_removal(functools.partial(_unwrap, target, name, handle))

    def wrap_in_place(self, function: Any, name: str, replace: Callable[[Function], Function]) -> None:
        """Make `function` run `replace(original)`, also for code that bound it before the patch.

        A function whose name is not `name` is a test's stand-in, and is left alone.
        """
        from softprobe_otel._util.in_place_patches import patch_for  # only this needs ctypes

        if patch := patch_for(function, name, replace):
            patch.switch(True)
            self.on_removal(lambda: patch.switch(False))

    def replace_method(self, kind: type, name: str, replace: Callable[[Function], Function]) -> None:
        """Set a method to `replace(original)`. For one that is called so often that `wrap` would double its cost."""
        original, is_inherited = getattr(kind, name), name not in vars(kind)
        setattr(kind, name, functools.wraps(original)(replace(original)))
        self.on_removal(lambda: delattr(kind, name) if is_inherited else setattr(kind, name, original))

    def on_removal(self, undo: Callable[[], object]) -> None:
        """Have `undo` called when the instrumentor is switched off."""
        self._undo.callback(undo)

    def instrument(self) -> None:
        """Patch the modules that are imported, and await the others. Episodes call this."""
        if self._active:
            return
        self._active = True
        try:
            for name in self.patchers():
                if name not in self._awaited or name in sys.modules:
                    if _is_being_imported(name):
                        importlib.import_module(name)  # waits for the thread that is in the middle of importing it
                    self._await_import(name)
        except BaseException:
            self.uninstrument()
            raise

    def _await_import(self, name: str) -> None:
        self._awaited.add(name)
        wrapt.register_post_import_hook(functools.partial(self._imported, name), name)

    def _imported(self, name: str, module: ModuleType) -> None:
        with self._lock, unobserved():
            # A library may be known under two names, as when httpx2 stands in for httpx.
            # A test's mock of a whole library is no module, and needs no patch.
            if not self._active or not isinstance(module, ModuleType) or module.__name__ in self._patched:
                return
            try:
                self.patchers()[name](module)
            except (AttributeError, ImportError) as error:
                problem = (
                    f"this version of {name} cannot be recorded or replayed ({error}); upgrade it or softprobe-otel"
                )
                for episode in context.running:
                    episode.fail(problem)
                if _is_being_imported(name):
                    # A hook fires once. A second attempt must not be given the library unpatched.
                    del sys.modules[name]
                    self._await_import(name)
                raise RecordingError(problem) from error
            self._patched.add(module.__name__)

    def uninstrument(self) -> None:
        """Remove this instrumentor's patches. Episodes call this."""
        with self._lock:
            self._active = False
            self._patched.clear()
            self._undo.close()


def require(kind: type, *names: str) -> None:
    """Raise AttributeError unless a class's objects have the private attributes that a patch will use.

    Most exist only on an instance, so a name counts as present if a method of the class uses it.
    """
    if missing := [name for name in names if not hasattr(kind, name) and name not in _used_by(kind)]:
        raise AttributeError(f"{kind.__name__} has no {', '.join(missing)}")


@functools.cache
def _used_by(kind: type) -> frozenset[str]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return frozenset(
        name for function in functions if inspect.isfunction(function) for name in function.__code__.co_names
    )


def _is_being_imported(name: str) -> bool:
    return bool(getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False))


def _unwrap(target: Any, name: str, handle: Any) -> None:
    # Under another library's plain patch ours cannot be taken out. With no episode it only passes calls on.
    with contextlib.suppress(wrapt.WrapperNotOutermostError):
        wrapt.unwrap_object(target, name, handle, missing_ok=True)
