"""Tests the options of the sockets that carry requests."""

import socket

import pytest
from workspace import prompt_rows

from bulkgen.providers import connection


@pytest.fixture
def socket_options(monkeypatch):
    """Record whether each new socket sends keep-alives, and after how many seconds of silence."""
    create_socket = connection.create_socket
    options = []

    def record(address_info):
        sock = create_socket(address_info)
        idle_option = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE
        is_on = bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
        options.append((is_on, sock.getsockopt(socket.IPPROTO_TCP, idle_option)))
        return sock

    monkeypatch.setattr(connection, "create_socket", record)
    return options


def test_live_requests_send_keep_alives(ws, socket_options):
    ws.job(prompt_rows(1))
    assert ws.run().ok == 1
    assert set(socket_options) == {(True, 60)}


def test_calls_about_batches_send_keep_alives(ws, batches, socket_options):
    ws.batch_job(prompt_rows(1))
    assert ws.run().ok == 1
    assert set(socket_options) == {(True, 60)}
