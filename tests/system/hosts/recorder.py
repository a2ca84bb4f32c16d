"""An engine that prints each request as a line of JSON, and can send ZeroMQ messages.

    recorder.py PORT [SOCKET_TYPE HOST:PORT TIMES MESSAGE]...

It uses ZeroMQ's defaults, as vLLM's engines do. TIMES is `once` or `often`.
"""

import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgpack
import zmq

REPLY = {"choices": [{"index": 0, "text": "recorded", "finish_reason": "stop"}]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(None, {})

    def do_POST(self):
        self.answer(json.loads(self.rfile.read(int(self.headers["content-length"]))), REPLY)

    def answer(self, body, reply):
        headers = {name.lower(): value for name, value in self.headers.items()}
        sys.stdout.write(json.dumps({"path": self.path, "headers": headers, "body": body}) + "\n")
        sys.stdout.flush()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", len(data := json.dumps(reply).encode()))
        self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def server_bind(self):
        self.socket.bind(self.server_address)  # without the look-up of our own name

    def handle_error(self, *_):
        pass  # a proxy that is killed hangs up


def send(kind, peer, times, message):
    socket = zmq.Context.instance().socket(getattr(zmq, kind))
    socket.connect(f"tcp://{peer}")
    socket.send(message := msgpack.packb(json.loads(message)))
    while True:
        time.sleep(0.2)
        if times == "often":
            socket.send(message)


if __name__ == "__main__":
    port, *words = sys.argv[1:]
    server = Server(("0.0.0.0", int(port)), Handler)
    for start in range(0, len(words), 4):
        threading.Thread(target=send, args=words[start : start + 4], daemon=True).start()
    server.serve_forever()
