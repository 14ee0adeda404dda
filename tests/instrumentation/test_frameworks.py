"""Endpoint names from routes and tasks, through real servers."""

import asyncio
import contextvars
import inspect
import io
import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from wsgiref.simple_server import WSGIRequestHandler, make_server
from wsgiref.util import FileWrapper

import celery
import django
import fastapi
import flask
import httpx
import pytest
import uvicorn
from celery.contrib.testing.worker import start_worker
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import FileResponse, HttpResponse, StreamingHttpResponse
from django.test import RequestFactory
from django.urls import include, path, re_path
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Mount, Route, Router
from uvicorn.middleware.wsgi import WSGIMiddleware
from websockets.sync.client import connect
from werkzeug.middleware.proxy_fix import ProxyFix

from otel_stopreason import endpoint, watch
from tests.support.mock_generation import get_recorded_endpoint
from tests.support.payloads import build_chat_body
from tests.support.provider import json_response
from tests.support.telemetry import instrument_in_memory

pytestmark = pytest.mark.filterwarnings("ignore:.*native WSGI implementation")
THREAD_POOL = ThreadPoolExecutor(1)
background_names = []
"""The endpoint names recorded after the response was sent."""


def record_background_name():
    background_names.append(get_recorded_endpoint())


def yield_chunks():
    yield "a "
    yield get_recorded_endpoint()


async def yield_chunks_async():
    yield "a "
    await asyncio.sleep(0)
    yield get_recorded_endpoint()


def yield_infinitely():
    try:
        while True:
            yield "x" * 65536
    finally:
        record_background_name()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def pop_background_name():
    wait_until(lambda: background_names)
    return background_names.pop(0)


@pytest.fixture(autouse=True)
def _clear_background_names():
    background_names.clear()


@pytest.fixture
def unsampled_telemetry():
    with instrument_in_memory(ALWAYS_OFF) as telemetry:
        yield telemetry
        assert not telemetry.spans
        assert telemetry.count_errors() == 0


@contextmanager
def run_asgi_server(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", loop="asyncio"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=30) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def run_wsgi_server(app):
    """One thread serves every request. The server handles `/outside` without the framework."""

    def dispatch_request(environ, start_response):
        if environ["PATH_INFO"] != "/outside":
            return app(environ, start_response)
        start_response("200 OK", [])
        return [get_recorded_endpoint().encode()]

    class NonLoggingHandler(WSGIRequestHandler):
        def log_message(self, *_):
            pass

    with make_server("127.0.0.1", 0, dispatch_request, handler_class=NonLoggingHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{server.server_port}", timeout=30) as client:
                yield client
        finally:
            server.shutdown()


# Every application here is built, and its server started, before `instrument()`.


def build_flask_app():
    app = flask.Flask(__name__)
    app.wsgi_app = ProxyFix(app.wsgi_app)
    outer_blueprint, inner_blueprint = flask.Blueprint("outer", __name__), flask.Blueprint("inner", __name__)

    async def handle_async(item_id):
        return get_recorded_endpoint()

    def respond_with_close_callback(item_id):
        response = flask.Response("a")
        response.call_on_close(record_background_name)
        return response

    views = {
        "plain": lambda item_id: get_recorded_endpoint(),
        "async": handle_async,
        "pool": lambda item_id: THREAD_POOL.submit(get_recorded_endpoint).result(),
        "stream": lambda item_id: yield_chunks(),
        "context": lambda item_id: flask.Response(flask.stream_with_context(yield_chunks())),
        "passthrough": lambda item_id: flask.Response(
            (chunk.encode() for chunk in yield_chunks()), direct_passthrough=True
        ),
        "handler": lambda item_id: flask.abort(418),
        "infinite": lambda item_id: yield_infinitely(),
        "closing": respond_with_close_callback,
        "failing": lambda item_id: 1 / 0,
        "file": lambda item_id: flask.send_file(io.BytesIO(b"file"), "text/plain"),
    }
    for name, view in views.items():
        inner_blueprint.add_url_rule(f"/{name}/<int:item_id>", name, view)
    outer_blueprint.register_blueprint(inner_blueprint, url_prefix="/in")
    app.register_blueprint(outer_blueprint, url_prefix="/out")
    for status in 404, 418:
        app.register_error_handler(status, lambda _: get_recorded_endpoint())
    return app


def handle_django_request(request, **_):
    return HttpResponse(get_recorded_endpoint())


async def handle_django_request_async(request, **_):
    return HttpResponse(get_recorded_endpoint())


def build_django_middleware(get_response):
    def run_middleware(request):
        if "early" in request.GET:
            return HttpResponse(get_recorded_endpoint())
        response = get_response(request)
        return HttpResponse(get_recorded_endpoint()) if "after_view" in request.GET else response

    return run_middleware


_django_views = {
    "plain": handle_django_request,
    "async": handle_django_request_async,
    "pool": lambda request, **_: HttpResponse(THREAD_POOL.submit(get_recorded_endpoint).result()),
    "stream": lambda request, **_: StreamingHttpResponse(yield_chunks()),
    "async-stream": lambda request, **_: StreamingHttpResponse(yield_chunks_async()),
    "infinite": lambda request, **_: StreamingHttpResponse(yield_infinitely()),
    "failing": lambda request, **_: 1 / 0,
    "file": lambda request, **_: FileResponse(io.BytesIO(b"file")),
}
urlpatterns = [
    path("", handle_django_request),
    re_path(r"^old/(?P<item_id>\d+)$", handle_django_request),
    path(
        "<slug:team>/", include([path(f"{name}/<int:item_id>", view) for name, view in _django_views.items()])
    ),
]


def build_django_app(handler):
    if not settings.configured:
        settings.configure(
            ROOT_URLCONF=__name__,
            ALLOWED_HOSTS=["*"],
            SECRET_KEY="dummy",
            MIDDLEWARE=[f"{__name__}.build_django_middleware"],
            LOGGING_CONFIG=None,
            TIME_ZONE=None,
        )
        django.setup()
    return handler()


def build_fastapi_router():
    router = fastapi.APIRouter(prefix="/own", default_response_class=PlainTextResponse)

    @router.get("/plain/{item_id}")
    def handle_sync(item_id: int):
        return get_recorded_endpoint()

    @router.get("/async/{item_id}")
    async def handle_async(item_id: int):
        return get_recorded_endpoint()

    @router.get("/dependency/{item_id}")
    async def handle_with_dependency(item_id: int, name=fastapi.Depends(get_recorded_endpoint)):  # noqa: B008
        return name

    @router.get("/executor/{item_id}")
    async def handle_in_executor(item_id: int):
        return await asyncio.get_running_loop().run_in_executor(None, get_recorded_endpoint)

    @router.get("/pool/{item_id}")
    def handle_in_pool(item_id: int):
        return THREAD_POOL.submit(get_recorded_endpoint).result()

    @router.get("/stream/{item_id}")
    async def handle_stream(item_id: int):
        return StreamingResponse(yield_chunks())

    @router.get("/async-stream/{item_id}")
    async def handle_async_stream(item_id: int):
        return StreamingResponse(yield_chunks_async())

    @router.get("/background/{item_id}")
    async def handle_in_background(item_id: int, tasks: fastapi.BackgroundTasks):
        tasks.add_task(record_background_name)

    @router.get("/explicit/{item_id}")
    @endpoint("explicit")
    async def handle_with_endpoint(item_id: int):
        return f"{get_recorded_endpoint()} {item_id + 1}"

    @router.websocket("/socket/{item_id}")
    async def handle_websocket(websocket: fastapi.WebSocket, item_id: int):
        await websocket.accept()
        await websocket.send_text(get_recorded_endpoint())

    return router


def handle_starlette_request(_request):
    return PlainTextResponse(get_recorded_endpoint())


async def minimal_asgi_app(scope, receive, send):
    await PlainTextResponse(get_recorded_endpoint())(scope, receive, send)


class ShortCircuitMiddleware:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        await (minimal_asgi_app if scope["path"] == "/early" else self.app)(scope, receive, send)


def build_fastapi_app():
    app, mounted_app = fastapi.FastAPI(), fastapi.FastAPI()
    outer_router, router = fastapi.APIRouter(), build_fastapi_router()
    outer_router.include_router(router, prefix="/{team}")
    outer_router.add_route("/starlette/{item_id}", handle_starlette_request)
    app.include_router(outer_router, prefix="/v1")
    app.include_router(router, prefix="/v2")
    mounted_app.include_router(router, prefix="/v3")
    app.mount("/tenants/{tenant}", mounted_app)
    app.mount(
        "/deep", Starlette(routes=[Mount("/{a}", routes=[Route("/{b:path}", handle_starlette_request)])])
    )
    app.mount("/bare", minimal_asgi_app)
    app.mount("/flask", WSGIMiddleware(build_flask_app()))
    app.mount("/django", build_django_app(ASGIHandler))
    app.get("/direct/{item_id}", response_class=PlainTextResponse)(lambda item_id: get_recorded_endpoint())

    @app.middleware("http")
    async def forward_in_new_task(request, call_next):
        return await call_next(request)

    return app


@pytest.fixture(scope="module")
def fastapi_client():
    with run_asgi_server(build_fastapi_app()) as client:
        yield client


@pytest.fixture(scope="module")
def flask_client():
    with run_wsgi_server(build_flask_app()) as client:
        yield client


@pytest.fixture(scope="module", params=["wsgi", "asgi"])
def django_client(request):
    server, handler = (
        (run_wsgi_server, WSGIHandler) if request.param == "wsgi" else (run_asgi_server, ASGIHandler)
    )
    with server(build_django_app(handler)) as client:
        yield client


def fetch_endpoint_name(client, url):
    return client.get(url).raise_for_status().text.removeprefix("a ")


ROUTE_PREFIXES = [("/v1/red", "/v1/{team}"), ("/v2", "/v2"), ("/tenants/acme/v3", "/tenants/{tenant}/v3")]


@pytest.mark.parametrize(("prefix", "template"), ROUTE_PREFIXES)
def test_fastapi_route_names_include_prefixes(fastapi_client, unsampled_telemetry, prefix, template):
    for handler_kind in "plain", "async", "dependency", "executor", "pool", "stream", "async-stream":
        name = f"{template}/own/{handler_kind}/{{item_id}}"
        assert fetch_endpoint_name(fastapi_client, f"{prefix}/own/{handler_kind}/7") == name
        assert unsampled_telemetry.sum_counter("stopreason.generations", endpoint=name) == 1
    fastapi_client.get(f"{prefix}/own/background/7")
    assert pop_background_name() == template + "/own/background/{item_id}"
    with connect(f"ws://127.0.0.1:{fastapi_client.base_url.port}{prefix}/own/socket/7") as websocket:
        assert websocket.recv(30) == template + "/own/socket/{item_id}"
    assert fetch_endpoint_name(fastapi_client, f"{prefix}/own/explicit/7") == "explicit 8"


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("/direct/7", "/direct/{item_id}"),
        ("/v1/starlette/7", "/v1/starlette/{item_id}"),
        ("/deep/x/y/z", "/deep/{a}/{b:path}"),
        ("/bare/secret", "/bare/{path}"),
        ("/flask/out/in/stream/7", "/flask/out/in/stream/<int:item_id>"),
        ("/flask/secret", "None"),
        ("/django/red/async-stream/7", "/django/<slug:team>/async-stream/<int:item_id>"),
    ],
)
def test_mounted_application_names_include_mount_prefix(fastapi_client, unsampled_telemetry, url, name):
    assert fetch_endpoint_name(fastapi_client, url) == name


def test_fastapi_concurrent_requests_have_independent_names(fastapi_client, unsampled_telemetry):
    cases = [
        (*prefix, handler_kind)
        for prefix in ROUTE_PREFIXES
        for handler_kind in ("pool", "async-stream", "executor")
    ] * 5
    with ThreadPoolExecutor(8) as pool:
        endpoint_names = pool.map(
            lambda case: fetch_endpoint_name(fastapi_client, f"{case[0]}/own/{case[2]}/1"), cases
        )
    assert list(endpoint_names) == [
        f"{template}/own/{handler_kind}/{{item_id}}" for _, template, handler_kind in cases
    ]


@pytest.mark.parametrize("root", [Starlette, Router])
def test_starlette_pipelined_request_does_not_inherit_name(unsampled_telemetry, root):
    """uvicorn starts a pipelined request from inside the `send` of the previous request."""
    routes = [
        Mount("/m", routes=[Route("/a", handle_starlette_request)]),
        Route("/b", handle_starlette_request),
    ]
    app = root(routes=routes, middleware=[(ShortCircuitMiddleware, (), {})])
    urls, response_bodies, tasks = ["/m/a", "/b", "/early"], [], []

    async def send(message):
        if "body" in message:
            response_bodies.append(message["body"].decode())
            if urls:
                start_request()

    def start_request():
        scope = {"type": "http", "method": "GET", "path": urls.pop(0), "headers": []}
        tasks.append(asyncio.create_task(app(scope, None, send)))

    async def main():
        start_request()
        for task in tasks:
            await task

    asyncio.run(main())
    assert response_bodies == ["/m/a", "/b", "None"]


def test_starlette_hooked_application_is_detected_as_asgi(unsampled_telemetry):
    app = Starlette(routes=[Route("/{item_id}", handle_starlette_request)])
    assert inspect.iscoroutinefunction(app.__call__)
    for application in app, app.router:
        with pytest.raises(TypeError):  # Otherwise some uvicorn versions treat it as a factory.
            application()
    with run_asgi_server(app) as client:
        assert fetch_endpoint_name(client, "/7") == "/{item_id}"


@pytest.mark.parametrize("kind", ["plain", "async", "pool", "stream", "context", "passthrough", "handler"])
def test_flask_route_name_applies_only_during_request(flask_client, unsampled_telemetry, kind):
    assert fetch_endpoint_name(flask_client, f"/out/in/{kind}/7") == f"/out/in/{kind}/<int:item_id>"
    assert fetch_endpoint_name(flask_client, "/outside") == "None"
    assert THREAD_POOL.submit(get_recorded_endpoint).result() == "None"


def test_flask_close_callbacks_have_route_name(flask_client, unsampled_telemetry):
    flask_client.get("/out/in/closing/7")
    assert pop_background_name() == "/out/in/closing/<int:item_id>"
    with flask_client.stream("GET", "/out/in/infinite/7"):
        pass
    assert pop_background_name() == "/out/in/infinite/<int:item_id>"
    assert flask_client.get("/out/in/failing/7").status_code == 500
    assert fetch_endpoint_name(flask_client, "/outside") == "None"


def test_flask_reused_response_gets_current_route_name(unsampled_telemetry):
    class ReusableBody:
        def __iter__(self):
            return yield_chunks()

    app, response = flask.Flask(__name__), flask.Response(ReusableBody())
    response.call_on_close(record_background_name)
    for url in "/a", "/b":
        app.add_url_rule(url, url, lambda: response)
    for url in "/a", "/b", "/a":
        with app.test_client().get(url) as client_response:
            assert client_response.text == f"a {url}"
        assert pop_background_name() == url


def test_unmatched_path_has_no_name(flask_client, django_client, unsampled_telemetry):
    assert fetch_endpoint_name(flask_client, "/users/secret") == "None"
    assert fetch_endpoint_name(django_client, "/users/secret?after_view") == "None"


@pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")
@pytest.mark.parametrize("kind", ["plain", "async", "pool", "stream", "async-stream"])
def test_django_route_name_applies_after_url_resolution(django_client, unsampled_telemetry, kind):
    assert fetch_endpoint_name(django_client, f"/red/{kind}/7") == f"<slug:team>/{kind}/<int:item_id>"
    assert fetch_endpoint_name(django_client, f"/red/{kind}/7?early") == "None"


def test_django_root_regex_and_middleware_names(django_client, unsampled_telemetry):
    assert fetch_endpoint_name(django_client, "/") == "/"
    assert fetch_endpoint_name(django_client, "/old/7") == r"^old/(?P<item_id>\d+)$"
    assert fetch_endpoint_name(django_client, "/red/plain/7?after_view") == "<slug:team>/plain/<int:item_id>"


def test_django_name_is_reset_after_request(unsampled_telemetry):
    with run_wsgi_server(build_django_app(WSGIHandler)) as client:
        with client.stream("GET", "/red/infinite/7"):
            pass
        assert pop_background_name() == "<slug:team>/infinite/<int:item_id>"
        assert client.get("/red/failing/7").status_code == 500
        assert fetch_endpoint_name(client, "/outside") == "None"


@pytest.mark.parametrize(
    ("build", "url"),
    [
        *[(build_flask_app, f"/out/in/{kind}/7") for kind in ("file", "closing", "context")],
        *[(lambda: build_django_app(WSGIHandler), f"/red/{kind}/7") for kind in ("file", "stream")],
    ],
)
def test_wsgi_response_equals_uninstrumented_response(build, url):
    app = build()
    build_django_app(WSGIHandler)  # RequestFactory needs settings.

    def serve_request():
        start_response_calls = []
        environ = RequestFactory().get(url).environ | {"wsgi.file_wrapper": FileWrapper}
        body = app(
            environ, lambda status, headers: start_response_calls.extend([status, sorted(dict(headers))])
        )
        body_chunks = list(body)  # The second chunk, if any, is the endpoint name.
        body.close()
        return type(body), start_response_calls, body_chunks[0], len(body_chunks)

    baseline_result = serve_request()
    with instrument_in_memory():
        assert serve_request() == baseline_result


def test_framework_hooks_propagate_application_exceptions(unsampled_telemetry):
    error = KeyError("application error")

    def raise_error(*_):
        raise error

    def yield_then_raise():
        yield "a"
        raise_error()

    app = flask.Flask(__name__)
    app.testing = True
    app.add_url_rule("/view", "view", raise_error)
    app.add_url_rule("/stream", "stream", yield_then_raise)
    scope = {"type": "http", "method": "GET", "path": "/", "headers": []}
    for action in (
        lambda: app.test_client().get("/view"),
        lambda: app.test_client().get("/stream").text,
        lambda: asyncio.run(Router([Route("/", raise_error)])(scope, None, None)),
        lambda: THREAD_POOL.submit(endpoint("e")(raise_error)).result(),
    ):
        with pytest.raises(KeyError) as exception_info:
            action()
        assert exception_info.value is error
        assert get_recorded_endpoint() == "None"


@pytest.fixture
def celery_tasks():
    app = celery.Celery(broker="memory://", backend="cache+memory://", set_as_current=False, fixups=[])
    app.conf.broker_transport_options = {"polling_interval": 0.01}
    app.conf.worker_hijack_root_logger = False

    @app.task(name="inner", shared=False)
    def run_inner():
        return get_recorded_endpoint()

    @app.task(name="outer", shared=False)
    def run_outer():
        return [
            get_recorded_endpoint(),
            THREAD_POOL.submit(get_recorded_endpoint).result(),
            run_inner.apply().result,
            run_inner(),
            get_recorded_endpoint(),
        ]

    @app.task(name="failing", shared=False)
    def raise_key_error():
        raise KeyError

    return app.tasks


@pytest.mark.parametrize("pool", ["solo", "threads"])
def test_celery_worker_started_before_instrument_names_tasks(celery_tasks, pool, caplog):
    caplog.set_level("WARNING")  # Restores the root logger's level, which the worker changes.
    with (
        start_worker(celery_tasks["outer"].app, pool=pool, perform_ping_check=False),
        instrument_in_memory(ALWAYS_OFF),
    ):
        with pytest.raises(KeyError):
            celery_tasks["failing"].delay().get(30, interval=0.01)
        assert celery_tasks["outer"].delay().get(30, interval=0.01) == [
            "outer",
            "outer",
            "inner",
            "outer",
            "outer",
        ]


def test_celery_name_is_reset_after_task(celery_tasks, unsampled_telemetry):
    assert celery_tasks["inner"].apply().get() == "inner"
    with pytest.raises(KeyError):
        celery_tasks["failing"].apply(throw=True)
    assert get_recorded_endpoint() == "None"


def test_thread_pool_propagates_only_instrumentation_variables(telemetry):
    application_variable = contextvars.ContextVar("application_variable", default="unset")
    application_variable.set("the caller's")
    with ThreadPoolExecutor(1) as pool:
        with endpoint("job"), watch() as generations:
            assert pool.submit(lambda: (get_recorded_endpoint(), application_variable.get())).result() == (
                "job",
                "unset",
            )
            pool.submit(application_variable.set, "the worker's").result()
            assert list(pool.map(lambda _: (get_recorded_endpoint(), application_variable.get()), [1])) == [
                ("job", "the worker's")
            ]
            assert pool.submit(dict, fn=1, job=2, values=3).result() == {"fn": 1, "job": 2, "values": 3}
        assert contextvars.Context().run(pool.submit, get_recorded_endpoint).result() == "None"
    assert len(generations) == 2
    assert len(telemetry.generations) == 2


def test_uninstrument_removes_framework_hooks():
    from celery import signals
    from django.core.handlers.base import BaseHandler

    def snapshot_hooks():
        patched_classes = Starlette, Router, Route, Mount, fastapi.routing.APIRoute, flask.Flask, BaseHandler
        attribute_ids = [
            id(value)
            for patched_class in (*patched_classes, ThreadPoolExecutor)
            for value in vars(patched_class).values()
        ]
        return attribute_ids, list(signals.task_prerun.receivers), list(signals.task_postrun.receivers)

    original_hooks = snapshot_hooks()
    with instrument_in_memory():
        assert all(
            current_hook != original_hook
            for current_hook, original_hook in zip(snapshot_hooks(), original_hooks, strict=True)
        )
    assert snapshot_hooks() == original_hooks


LATE_IMPORT_PROGRAM = """
import json, sys
from otel_stopreason import StopReasonInstrumentor, watch
StopReasonInstrumentor().instrument()
loaded = {"starlette", "fastapi", "flask", "django", "celery", "websockets"} & set(sys.modules)

import asyncio, celery, django.conf, django.http, django.test, django.urls, fastapi, flask, httpx

def send_request():
    httpx.post(sys.argv[1] + "/chat/completions", json={"model": "m"})
    return ""

api, site = fastapi.FastAPI(), flask.Flask("site")
api.get("/fastapi")(send_request)
site.get("/flask")(send_request)
urlpatterns = [django.urls.path("django", lambda _: django.http.HttpResponse(send_request()))]
django.conf.settings.configure(ROOT_URLCONF="__main__", ALLOWED_HOSTS=["*"])
django.setup()
with watch() as generations:
    asyncio.run(httpx.AsyncClient(transport=httpx.ASGITransport(api)).get("http://app.test/fastapi"))
    site.test_client().get("/flask")
    django.test.Client().get("/django")
    celery.Celery().task(send_request, name="celery").apply()
print(json.dumps([list(loaded), [generation.endpoint for generation in generations]]))
"""


def test_frameworks_imported_after_instrument_are_hooked(provider):
    provider.set_responses(json_response(build_chat_body()))
    output = subprocess.check_output([sys.executable, "-c", LATE_IMPORT_PROGRAM, provider.url])
    assert json.loads(output) == [[], ["/fastapi", "/flask", "django", "celery"]]
