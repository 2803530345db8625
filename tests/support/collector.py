"""An OpenTelemetry collector on loopback, for OTLP over gRPC and over HTTP."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.support.processes import wait_until

PROMPTLY = {"OTEL_BSP_SCHEDULE_DELAY": "50"}


def _plain(value):
    found = getattr(value, value.WhichOneof("value"))
    return list(map(_plain, found.values)) if value.HasField("array_value") else found


def attributes(of):
    return {each.key: _plain(each.value) for each in of.attributes}


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.exports = []

    def Export(self, request, context):
        self.exports.append(request)
        return messages.ExportTraceServiceResponse()

    @property
    def spans(self):
        scopes = (scope for export in self.exports for each in export.resource_spans for scope in each.scope_spans)
        return [span for scope in scopes for span in scope.spans]

    def trace(self, request_id):
        """Wait for a request's span, which is the last of its trace to be sent."""
        [root] = wait_until(lambda: [s for s in self.spans if attributes(s).get("gen_ai.request.id") == request_id])
        children = [span for span in self.spans if span.parent_span_id == root.span_id]
        return SimpleNamespace(root=root, about=attributes(root), children=children, names=[s.name for s in children])

    @contextlib.contextmanager
    def over_grpc(self):
        server = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(self, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"grpc://127.0.0.1:{port}"
        finally:
            server.stop(None)

    @contextlib.contextmanager
    def over_http(self):
        exports = self.exports

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                exports.append(messages.ExportTraceServiceRequest.FromString(body))
                self.send_response(200)
                self.end_headers()

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}/v1/traces"
            finally:
                server.shutdown()
