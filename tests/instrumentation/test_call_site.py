"""Tests of `call_site`, `call_stack` and `libraries`."""

import asyncio
import importlib
import json
import sys

import httpx2
import openai
import pytest

from otel_stopreason import watch
from otel_stopreason._instrumentation.call_site import MAX_APPLICATION_FRAMES
from tests.support import payloads
from tests.support.external import skip_or_fail
from tests.support.subprocesses import run_python

pytestmark = pytest.mark.usefixtures("telemetry")
CLIENT_OPTIONS = {"api_key": "dummy", "base_url": "http://llm.test/v1"}


def respond_truncated(request):
    if json.loads(request.content).get("stream"):
        events = b"".join(payloads.build_chat_events("length"))
        return httpx2.Response(200, content=events, headers={"content-type": "text/event-stream"})
    return httpx2.Response(200, json=payloads.build_chat_body("length"))


TRANSPORT = httpx2.MockTransport(respond_truncated)
CLIENT = openai.OpenAI(**CLIENT_OPTIONS, http_client=httpx2.Client(transport=TRANSPORT))
ASYNC_HTTP_CLIENT = httpx2.AsyncClient(transport=TRANSPORT)
ASYNC_CLIENT = openai.AsyncOpenAI(**CLIENT_OPTIONS, http_client=ASYNC_HTTP_CLIENT)


def get_function_names(generation):
    return [frame.rpartition(" in ")[2] for frame in generation.call_stack or ()]


def import_module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        return skip_or_fail(f"the package {name}")


def create_completion():
    CLIENT.chat.completions.create(model="m", messages=[])
    return sys._getframe().f_lineno - 1


async def create_completion_async():
    await ASYNC_CLIENT.chat.completions.create(model="m", messages=[])


def test_call_stack_distinguishes_callers_of_shared_wrapper(telemetry):
    def summarize():
        return create_completion()

    def translate():
        return create_completion()

    line_number = summarize()
    translate()
    first_generation, second_generation = telemetry.generations
    assert (
        first_generation.call_site
        == second_generation.call_site
        == f"{__file__}:{line_number} in create_completion"
    )
    assert (first_generation.call_stack[0], first_generation.libraries) == (
        first_generation.call_site,
        ("openai", "httpx2"),
    )
    assert get_function_names(first_generation)[:2] == ["create_completion", "summarize"]
    assert get_function_names(second_generation)[:2] == ["create_completion", "translate"]


def test_call_stack_of_deep_recursion_is_bounded(telemetry):
    def recurse(depth):
        return recurse(depth - 1) if depth else create_completion()

    recurse(50)
    assert get_function_names(telemetry.get_only_generation()) == [
        "create_completion",
        *["recurse"] * (MAX_APPLICATION_FRAMES - 1),
    ]


def test_call_stack_continues_into_awaiting_task_and_async_generator(telemetry):
    async def yield_results():
        yield await asyncio.gather(create_completion_async())

    async def main():
        [result async for result in yield_results()]

    asyncio.run(main())
    function_names = [
        name for name in get_function_names(telemetry.get_only_generation()) if name != "<listcomp>"
    ]
    assert function_names == ["create_completion_async", "yield_results", "main"]


def test_call_stack_of_unawaited_task_excludes_unrelated_tasks(telemetry):
    async def main():
        task = asyncio.create_task(create_completion_async())
        while not task.done():
            await asyncio.sleep(0)

    asyncio.run(main())
    assert get_function_names(telemetry.get_only_generation()) == ["create_completion_async"]


@pytest.mark.parametrize("method", ["ainvoke", "astream", "abatch"])
def test_call_site_of_async_langchain_is_application_frame(method, telemetry):
    model = import_module("langchain_openai").ChatOpenAI(
        model="m", **CLIENT_OPTIONS, http_async_client=ASYNC_HTTP_CLIENT
    )
    chain = import_module("langchain_core.prompts").ChatPromptTemplate.from_template("{question}") | model

    async def run_chain():
        if method == "astream":
            async for _ in chain.astream({"question": "Hi"}):
                pass
        else:
            await getattr(chain, method)([{"question": "Hi"}] if method == "abatch" else {"question": "Hi"})

    asyncio.run(run_chain())
    assert get_function_names(telemetry.get_only_generation()) == ["run_chain"]
    assert telemetry.get_only_generation().libraries[0] == "langchain_core"


def test_call_site_of_pydantic_ai_is_application_frame(telemetry):
    provider = import_module("pydantic_ai.providers.openai").OpenAIProvider(openai_client=ASYNC_CLIENT)
    model = import_module("pydantic_ai.models.openai").OpenAIChatModel("m", provider=provider)

    async def run_agent():
        await import_module("pydantic_ai").Agent(model).run("Hi")

    with watch() as generations:
        asyncio.run(run_agent())
    assert get_function_names(generations[0]) == ["run_agent"]


INSTALLED_APPLICATION = """
import httpx
from otel_stopreason import StopReasonInstrumentor, watch

def main():
    StopReasonInstrumentor().instrument()
    response = httpx.Response(200, json={"choices": [{"finish_reason": "length"}]})
    transport = httpx.MockTransport(lambda _: response)
    with watch() as generations:
        httpx.Client(transport=transport).post("http://llm.test/chat/completions", json={"model": "m"})
    print(generations[0].call_site.rpartition("/")[2], *generations[0].libraries)
"""


@pytest.mark.parametrize(
    ("program", "arguments"),
    [
        ("import runpy; runpy.run_module('shop', run_name='__main__', alter_sys=True)", []),
        ("from shop.app import main; main()", ["--workers", "2", "shop.app:create_app()"]),
        ("from shop.app import main; main()", ["-A", "shop", "worker"]),
        ("import sys; __file__ = sys.executable + '-shop'; from shop.app import main; main()", []),
    ],
    ids=["python -m", "server argument", "celery argument", "console script"],
)
def test_call_site_of_application_in_site_packages_is_found(program, arguments, tmp_path):
    package_directory = tmp_path / "site-packages" / "shop"
    package_directory.mkdir(parents=True)
    (package_directory / "app.py").write_text(INSTALLED_APPLICATION)
    (package_directory / "__main__.py").write_text("from shop.app import main; main()")
    output, _ = run_python(program, *arguments, env={"PYTHONPATH": str(package_directory.parent)})
    assert output.split() == ["app.py:10", "in", "main", "httpx"]
