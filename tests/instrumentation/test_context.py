"""Tests of `endpoint` and `watch`."""

import asyncio
import contextvars
import enum
import functools
import gc
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager

import httpx
import pytest

from otel_stopreason import endpoint, watch
from tests.support.mock_generation import get_recorded_endpoint, send_generation
from tests.support.payloads import build_chat_body, build_chat_events
from tests.support.provider import HANG, json_response, stream_response

pytestmark = [
    pytest.mark.usefixtures("telemetry"),
    pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning"),
]


def run_in_loop(main):
    """Run a coroutine function, and fail if the loop's exception handler is called."""
    loop_errors = []

    async def run_with_handler():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: loop_errors.append(context))
        return await main()

    result = asyncio.run(run_with_handler())
    assert not loop_errors
    return result


def test_endpoint_settings_appear_in_generation(telemetry, provider):
    provider.set_responses(json_response(build_chat_body("length", 64)))
    with endpoint("summarise", cap=512, prompt_version=3):
        httpx.post(f"{provider.url}/chat/completions", json={"model": "m", "max_tokens": 64})
    generation = telemetry.get_only_generation()
    assert (generation.endpoint, generation.configured_cap, generation.prompt_version) == (
        "summarise",
        512,
        "3",
    )
    assert generation.cause == "cap_mismatch"


def test_endpoint_inner_block_replaces_all_outer_settings(telemetry):
    outer_endpoint = endpoint("outer", 100, "v1")
    with outer_endpoint:
        with pytest.raises(KeyError), endpoint("inner"):
            send_generation()
            with outer_endpoint:
                send_generation()
            send_generation()
            raise KeyError
        send_generation()
    send_generation()
    inner_settings, outer_settings = ("inner", None, None), ("outer", 100, "v1")
    settings = [
        (generation.endpoint, generation.configured_cap, generation.prompt_version)
        for generation in telemetry.generations
    ]
    assert settings == [inner_settings, outer_settings, inner_settings, outer_settings, (None, None, None)]


@pytest.mark.parametrize(
    "arguments",
    [
        ("",),
        (" ",),
        (None,),
        (b"a",),
        (get_recorded_endpoint,),
        *[("a", cap) for cap in (0, -1, True, 1.5, "64")],
    ],
)
def test_endpoint_invalid_argument_raises_value_error(arguments):
    with pytest.raises(ValueError, match="cap must be" if arguments[1:] else "name must be"):
        endpoint(*arguments)


@pytest.mark.parametrize("target", [dict, "text", property(get_recorded_endpoint)])
def test_decorator_on_non_function_raises_type_error(target):
    with pytest.raises(TypeError, match="must be a function"):
        endpoint("a")(target)


def test_endpoint_enum_arguments_are_converted_to_plain_values(telemetry):
    endpoint_names, cap_enum = enum.Enum("Names", {"A": "a"}, type=str), enum.IntEnum("Caps", {"BIG": 9})
    with endpoint(endpoint_names.A, cap_enum.BIG, endpoint_names.A):
        send_generation()
    generation = telemetry.get_only_generation()
    assert (
        repr((generation.endpoint, generation.configured_cap, generation.prompt_version)) == "('a', 9, 'a')"
    )


@endpoint("a")
def decorated_function(self, function: int = 1):
    """The original docstring."""
    return get_recorded_endpoint(), self, function


def test_decorator_preserves_metadata_signature_and_pickling():
    assert decorated_function(self=1, function=2) == ("a", 1, 2)
    assert (decorated_function.__name__, decorated_function.__doc__) == (
        "decorated_function",
        "The original docstring.",
    )
    assert str(inspect.signature(decorated_function)) == "(self, function: int = 1)"
    assert pickle.loads(pickle.dumps(decorated_function)) is decorated_function
    assert get_recorded_endpoint() == "None"


def test_decorator_on_methods_preserves_binding():
    class Service:
        @endpoint("method")
        def get_instance_endpoint(self):
            return get_recorded_endpoint(), self

        @endpoint("class")
        @classmethod
        def get_class_endpoint(cls):
            return get_recorded_endpoint(), cls

        @endpoint("static")
        @staticmethod
        def get_static_endpoint():
            return get_recorded_endpoint()

    service = Service()
    assert service.get_instance_endpoint() == ("method", service)
    assert service.get_class_endpoint() == ("class", Service)
    assert service.get_static_endpoint() == "static"


async def await_endpoint():
    await asyncio.sleep(0)
    return get_recorded_endpoint()


def yield_endpoints():
    yield get_recorded_endpoint()
    yield get_recorded_endpoint()


async def yield_endpoints_async():
    yield await await_endpoint()
    yield await await_endpoint()


def wrap_in_lambda(function):
    return functools.wraps(function)(lambda: function())


@pytest.mark.parametrize(
    "function", [get_recorded_endpoint, await_endpoint, yield_endpoints, yield_endpoints_async]
)
def test_decorator_preserves_function_kind(function):
    for is_expected_kind in (
        inspect.iscoroutinefunction,
        inspect.isgeneratorfunction,
        inspect.isasyncgenfunction,
    ):
        assert is_expected_kind(endpoint("a")(function)) == is_expected_kind(function)


@pytest.mark.parametrize("wrap", [lambda function: function, functools.partial, wrap_in_lambda])
def test_decorator_scope_is_inactive_between_yields(wrap):
    async def main():
        with endpoint("caller"):
            assert await asyncio.create_task(endpoint("a")(wrap(await_endpoint))()) == "a"
            assert (await endpoint("a")(wrap(await_endpoint))(), get_recorded_endpoint()) == ("a", "caller")
            assert [(name, get_recorded_endpoint()) for name in endpoint("a")(wrap(yield_endpoints))()] == [
                ("a", "caller")
            ] * 2
            endpoint_names = [
                (name, get_recorded_endpoint()) async for name in endpoint("a")(wrap(yield_endpoints_async))()
            ]
            assert endpoint_names == [("a", "caller")] * 2

    run_in_loop(main)


def test_decorator_returns_started_generator_unwrapped():
    started_generator = yield_endpoints()
    next(started_generator)
    assert endpoint("a")(lambda: started_generator)() is started_generator


def test_decorated_generator_forwards_send_throw_and_close():
    close_events = []

    @endpoint("a")
    def exchange_values():
        try:
            with endpoint("block"):
                sent_value = yield get_recorded_endpoint()
                try:
                    yield sent_value, get_recorded_endpoint()
                except KeyError as error:
                    yield error, get_recorded_endpoint()
            return get_recorded_endpoint()
        finally:
            close_events.append(get_recorded_endpoint())

    error, iterator = KeyError(), exchange_values()
    # Starlette runs each step of a sync generator in a new context.
    assert contextvars.copy_context().run(next, iterator) == "block"
    assert contextvars.copy_context().run(iterator.send, 1) == (1, "block")
    assert (iterator.throw(error), get_recorded_endpoint()) == ((error, "block"), "None")
    with pytest.raises(StopIteration, match=r"^a$"):
        next(iterator)
    next(iterator := exchange_values())
    iterator.close()
    next(iterator := exchange_values())
    with pytest.raises(OSError):
        iterator.throw(OSError())
    assert (close_events, get_recorded_endpoint()) == (["a"] * 3, "None")


def test_decorated_async_generator_forwards_send_throw_close_and_cancel():
    close_events = []

    @endpoint("a")
    async def exchange_values():
        try:
            sent_value = yield get_recorded_endpoint()
            try:
                yield sent_value, get_recorded_endpoint()
            except KeyError as error:
                yield error, get_recorded_endpoint()
            await asyncio.Future()
        finally:
            close_events.append(await await_endpoint())

    async def main():
        error, iterator = KeyError(), exchange_values()
        assert await asyncio.ensure_future(anext(iterator)) == "a"
        assert await iterator.asend(1) == (1, "a")
        assert await iterator.athrow(error) == (error, "a")
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(anext(iterator), 0.001)
        await anext(iterator := exchange_values())
        await iterator.aclose()
        assert (close_events, get_recorded_endpoint()) == (["a", "a"], "None")

    run_in_loop(main)


@pytest.mark.parametrize("lifetime", ["dropped", "in a cycle", "kept until shutdown"])
def test_decorated_async_generator_unfinished_is_finalized_once(lifetime):
    close_events, retained_generators = [], []

    @endpoint("a")
    async def yield_once(_holder):
        try:
            yield
        finally:
            close_events.append(await await_endpoint())

    async def main():
        generator_references = retained_generators if lifetime == "kept until shutdown" else []
        generator_references.append(yield_once(generator_references if lifetime == "in a cycle" else None))
        await anext(generator_references[0])
        del generator_references
        gc.collect()
        for _ in range(10):
            await asyncio.sleep(0)

    run_in_loop(main)
    assert close_events == ["a"]


def test_decorated_generator_works_as_context_manager():
    async def main():
        @asynccontextmanager
        @endpoint("a")
        async def open_resource():
            yield get_recorded_endpoint()

        with pytest.raises(KeyError):
            async with open_resource() as name:
                assert (name, get_recorded_endpoint()) == ("a", "None")
                raise KeyError

    run_in_loop(main)
    with pytest.raises(KeyError), contextmanager(endpoint("a")(yield_endpoints))() as name:
        assert (name, get_recorded_endpoint()) == ("a", "None")
        raise KeyError


def test_endpoint_blocks_in_generators_exit_in_any_order():
    def enter_block(name):
        with endpoint(name):
            yield

    first_block, second_block = enter_block("first"), enter_block("second")
    next(first_block), next(second_block)
    first_block.close()
    assert get_recorded_endpoint() == "second"
    second_block.close()
    assert get_recorded_endpoint() == "None"


def test_endpoint_block_closed_by_another_task_is_exited():
    async def main():
        closed_event = asyncio.Event()

        async def yield_watch_list():
            try:
                with endpoint("stream"), watch() as generations:
                    yield generations
            finally:
                closed_event.set()

        with endpoint("caller"):
            generations = await anext(yield_watch_list())
            await closed_event.wait()
            assert (get_recorded_endpoint(), generations) == ("caller", [])
        assert get_recorded_endpoint() == "None"

    run_in_loop(main)


def test_decorated_coroutine_closed_in_another_context_preserves_its_endpoint():
    shared_endpoint = endpoint("a")
    suspended_coroutine = shared_endpoint(await_endpoint)()
    contextvars.copy_context().run(suspended_coroutine.send, None)
    with shared_endpoint:
        suspended_coroutine.close()
        assert get_recorded_endpoint() == "a"


def test_endpoint_applies_to_task_that_outlives_block():
    async def check_task_endpoint():
        with endpoint("a"):
            task = asyncio.create_task(await_endpoint())
        assert (get_recorded_endpoint(), await task) == ("None", "a")

    run_in_loop(check_task_endpoint)


def test_endpoint_object_shared_between_threads_is_isolated():
    reused_endpoint, barrier = endpoint("shared"), threading.Barrier(4, timeout=30)

    def run_job(own_name):
        with watch() as generations, endpoint(own_name):
            with reused_endpoint:
                barrier.wait()
                send_generation()
                barrier.wait()
            send_generation()
        return [generation.endpoint for generation in generations]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_job, "abcd")) == [["shared", own_name] for own_name in "abcd"]


def test_watch_nested_blocks_collect_their_own_generations():
    with watch() as outer_generations:
        send_generation()
        with pytest.raises(KeyError), watch() as inner_generations:
            send_generation()
            raise KeyError
        send_generation()
    send_generation()
    assert (type(outer_generations), len(outer_generations), len(inner_generations)) == (list, 3, 1)
    assert inner_generations[0] is outer_generations[1]


def test_watch_in_concurrent_tasks_is_isolated():
    async def run_job(name):
        with watch() as generations, endpoint(name):
            await await_endpoint()
            await await_endpoint()
        return [generation.endpoint for generation in generations]

    async def main():
        with watch() as all_generations:
            assert await asyncio.gather(run_job("a"), run_job("b")) == [["a", "a"], ["b", "b"]]
        assert len(all_generations) == 4

    run_in_loop(main)


def test_stream_keeps_endpoint_and_watcher_of_its_start(provider):
    provider.set_responses(stream_response(build_chat_events("length")))
    with httpx.Client() as client:
        request = client.build_request("POST", f"{provider.url}/chat/completions", json={"stream": True})
        with watch() as start_block_generations, endpoint("start"):
            response = client.send(request, stream=True)
        assert start_block_generations == []
        with watch() as read_block_generations, endpoint("read"):
            response.read()
    [generation] = start_block_generations
    assert (generation.endpoint, generation.outcome, read_block_generations) == ("start", "truncated", [])


def test_watch_exit_records_dropped_stream(telemetry, provider):
    provider.set_responses(stream_response([build_chat_events()[0], HANG]))
    with httpx.Client() as client, watch() as generations:
        request = client.build_request("POST", f"{provider.url}/chat/completions", json={"stream": True})
        client.send(request, stream=True)
        gc.collect()
    assert generations == [telemetry.get_only_generation()]
    assert generations[0].outcome == "abandoned"
