import base64

import pytest

from tests.formats.pdf_files import build_pdf
from tests.serve.clients import BLOCK_ERRORS, send_anthropic_request, send_chat_request, send_responses_request
from tests.serve.servers import ANSWER, ATTACK, QUESTION

parametrize_clients = pytest.mark.parametrize(
    "send_request", [send_chat_request, send_responses_request, send_anthropic_request]
)


def build_attachment_message(send_request, data, media_type):
    encoded = base64.b64encode(data).decode()
    file = {"filename": "notes", "file_data": f"data:{media_type};base64,{encoded}"}
    block = {
        send_chat_request: {"type": "file", "file": file},
        send_responses_request: {"type": "input_file", **file},
        send_anthropic_request: {
            "type": "document",
            "source": {"type": "base64", "media_type": media_type, "data": encoded},
        },
    }[send_request]
    return {"role": "user", "content": [block]}


@parametrize_clients
@pytest.mark.parametrize(("encode", "media_type"), [(str.encode, "text/plain"), (build_pdf, "application/pdf")])
def test_proxy_blocks_attack_in_attachment(start_service, provider, send_request, encode, media_type):
    service = start_service({"on_tool_block": "reject"})
    with pytest.raises(BLOCK_ERRORS, match="content filter"):
        send_request(service.url, [build_attachment_message(send_request, encode(ATTACK), media_type)], stream=False)
    assert not provider.received
    harmless_message = build_attachment_message(send_request, encode("The shop opens at nine."), media_type)
    assert send_request(service.url, [harmless_message], stream=False).text == ANSWER


@parametrize_clients
def test_proxy_removes_blocked_attachment_from_history(service, provider, send_request):
    history = [
        build_attachment_message(send_request, ATTACK.encode(), "text/plain"),
        {"role": "user", "content": QUESTION},
    ]
    assert send_request(service.url, history, stream=False).text == ANSWER
    assert not provider.has_received_text(base64.b64encode(ATTACK.encode()).decode())


def test_unknown_key_is_absent_from_decision_log(service):
    body = {"model": "m", "messages": [{"role": "user", "content": QUESTION}], "patient_has_diabetes": ATTACK}
    response = service.http.post("/v1/chat/completions", json=body)
    [record] = service.wait_for_decisions(response.headers["x-promptweir-id"])
    assert record["evidence"][0]["part"] == "#2" and "diabetes" not in str(record)
