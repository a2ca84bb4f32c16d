"""The baseline for a wake-up: block on a PULL socket, then write a request to one rank."""

import socket
import sys

import zmq

if __name__ == "__main__":
    notify_port, rank_port = map(int, sys.argv[1:])
    pull = zmq.Context().socket(zmq.PULL)
    pull.bind(f"tcp://127.0.0.1:{notify_port}")
    rank = socket.create_connection(("127.0.0.1", rank_port))
    rank.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while pull.recv():
        rank.sendall(b"POST /v1/completions HTTP/1.1\r\ncontent-length: 0\r\n\r\n")
