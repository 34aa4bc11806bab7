import json
import tomllib

import pytest

from tests.support.chat import (
    make_call_events,
    make_finish_events,
    make_text_events,
    run_bakeoff_against,
    run_bakeoff_command,
    serve_chat,
)
from tests.support.cli import run_samebits

SHOP_SUITE = """\
name = "shop"
system = "You keep a shop."
tools = [{ name = "order", parameters = { type = "object", properties = { count = { type = "integer" } } } }]

[[questions]]
id = "orders"
prompt = "Order two."
call = { name = "order", arguments = { count = 2 } }

[[questions]]
id = "opens"
prompt = '''When do
you open?'''
contains = ["At", 9]
contains_any = ["am", "o'clock"]
contains_none = "closed"
match_case = true

[[questions]]
id = "confirms"
messages = [{ role = "User", content = "Say yes." }]
equals = "yes"
visible_answer_tokens = 4
"""


def make_shop_handler(opening_hours="At 9 am.", confirmation=" Yes\n"):
    def handle_request(request):
        prompt = request["messages"][-1]["content"]
        if prompt == "Order two.":
            return [*make_call_events("order", '{"count": 2}'), *make_finish_events("tool_calls")]
        return make_text_events(opening_hours if prompt.startswith("When") else confirmation)

    return handle_request


def write_suite(directory, content, name="shop.toml"):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return ("--suite-file", directory / name, "--repetitions", 1)


def test_sends_system_message_tools_and_budget(tmp_path):
    with serve_chat(make_shop_handler()) as chat:
        outcome, _ = run_bakeoff_command(
            chat.url, tmp_path, *write_suite(tmp_path, SHOP_SUITE), "--reasoning-headroom-tokens", 0
        )

    assert outcome.get_targets("ok") == {("shop", "bakeoff.question", name) for name in ("orders", "opens", "confirms")}
    assert [request["max_tokens"] for request in chat.requests] == [256, 256, 4]
    assert chat.requests[2]["messages"] == [
        {"role": "system", "content": "You keep a shop."},
        {"role": "user", "content": "Say yes."},
    ]
    assert chat.requests[0]["tools"][0]["function"]["parameters"]["properties"] == {"count": {"type": "integer"}}


def test_question_system_message_overrides_suite(tmp_path):
    suite = SHOP_SUITE.replace("messages = [", 'messages = [{ role = "system", content = "Agree." }, ')
    with serve_chat(make_shop_handler()) as chat:
        run_bakeoff_command(chat.url, tmp_path, *write_suite(tmp_path, suite))

    assert [message["content"] for message in chat.requests[2]["messages"]] == ["Agree.", "Say yes."]


@pytest.mark.parametrize(
    ("answers", "criterion"),
    [
        ({"opening_hours": "At 8 am."}, "contains"),
        ({"opening_hours": "at 9 am."}, "contains"),
        ({"opening_hours": "At 9."}, "contains_any"),
        ({"opening_hours": "At 9 am we are closed."}, "contains_none"),
        ({"confirmation": "Yes, gladly."}, "equals"),
    ],
)
def test_each_criterion_can_fail(tmp_path, answers, criterion):
    outcome, record = run_bakeoff_against(make_shop_handler(**answers), tmp_path, *write_suite(tmp_path, SHOP_SUITE))

    assert [list(check["expected"]) for check in outcome.get_checks("mismatch")] == [[criterion]]
    assert record["failures"][0]["eval_id"] in ("opens", "confirms")


def test_digest_is_independent_of_file_encoding(tmp_path):
    data = tomllib.loads(SHOP_SUITE)
    data["tools"] = [{"type": "function", "function": data["tools"][0]}]
    encodings = {
        "plain.toml": SHOP_SUITE,
        "windows.toml": b"\xef\xbb\xbf" + SHOP_SUITE.replace("\n", "\r\n").encode(),
        "wide.JSON": json.dumps(data, sort_keys=True).encode("utf-16"),
        "other.toml": SHOP_SUITE.replace("closed", "shut"),
    }
    digests = []
    for name, content in encodings.items():
        _, record = run_bakeoff_against(
            make_shop_handler(), tmp_path, *write_suite(tmp_path, content, name), "--replace"
        )
        digests.append(record["suites"]["shop"]["sha256"])

    assert digests[0] == digests[1] == digests[2] != digests[3]


@pytest.mark.parametrize(
    ("old", "new", "identifier"),
    [
        ('equals = "yes"', "", "contains_none"),
        ('equals = "yes"', 'contains = ""', "contains.0"),
        ("contains_any", "contain_any", "'contains_any'"),
        ('call = { name = "order"', 'call = { name = "odrer"', "'order'"),
        ('id = "opens"', 'id = "orders"', "'orders'"),
        ('name = "shop"', 'name = "Tool"', "'Tool'"),
        ('prompt = "Order two."', "", "`prompt`"),
        ("count = 2", "count = 2027-01-01", "arguments.count"),
        ("count = 2", 'count = "2"', "count = '2'"),
        ('name = "shop"', 'name = "a\\nb"', "name: "),
        ("count = 2", "count = nan", "shop.toml"),
        ("[[questions]]", "[[questions]", "TOML"),
    ],
)
def test_rejects_invalid_suite_before_any_request(tmp_path, old, new, identifier):
    with serve_chat() as chat:
        options = write_suite(tmp_path, SHOP_SUITE.replace(old, new))
        outcome = run_samebits("bakeoff", chat.url, "-o", tmp_path / "run.json", *options)

    assert (outcome.exit_code, chat.headers) == (2, [])
    assert "shop.toml: " in outcome.stderr and identifier in outcome.stderr


def test_matching_normalizes_unicode(tmp_path):
    suite = SHOP_SUITE.replace('equals = "yes"', 'equals = "si\N{COMBINING ACUTE ACCENT}"')
    outcome, _ = run_bakeoff_against(make_shop_handler(confirmation="Sí"), tmp_path, *write_suite(tmp_path, suite))

    assert outcome.exit_code == 0
