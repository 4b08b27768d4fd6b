"""Logins, TLS and ACLs, on Apache Kafka."""

import uuid

import pytest
from confluent_kafka import admin

from dstream.core.errors import InputError
from tests.errors import raises
from tests.kafka.brokers import PLAIN_PASSWORD, PLAIN_USER
from tests.kafka.clusters import DEADLINE_S, eventually
from tests.kafka.jobs import job

pytestmark = pytest.mark.slow


def new_login(apache, mechanism="SCRAM-SHA-256"):
    user, password = PLAIN_USER, PLAIN_PASSWORD
    if mechanism != "PLAIN":
        user, password, client = uuid.uuid4().hex, uuid.uuid4().hex, admin.AdminClient(apache.settings)
        info = admin.ScramCredentialInfo(admin.ScramMechanism[mechanism.replace("-", "_")], 4096)
        change = admin.UserScramCredentialUpsertion(user, info, password.encode())
        client.alter_user_scram_credentials([change])[user].result(DEADLINE_S)
        eventually(lambda: user in client.describe_user_scram_credentials().result(DEADLINE_S))
    login = {"sasl.mechanism": mechanism, "sasl.username": user, "sasl.password": password}
    return {"security.protocol": "SASL_PLAINTEXT", **login}


def allow(apache, login, *rights):
    """A right is an operation, a kind of resource and a name, which is a prefix unless it is a topic's."""
    client, user = admin.AdminClient(apache.settings), f"User:{login['sasl.username']}"
    for operation, kind, name in rights:
        fields = (kind, name, "literal" if kind == "topic" else "prefixed", user, "*", operation, "allow")
        [made] = client.create_acls([admin.AclBinding(*fields)]).values()
        made.result(DEADLINE_S)
        eventually(lambda: client.describe_acls(admin.AclBindingFilter(*fields)).result(DEADLINE_S))  # noqa: B023


def for_transactions(topic):
    return [("write", "transactional_id", "dstream-"), ("read", "group", "dstream-"), ("read", "topic", topic)]


def copy(folder, servers, given, made, login, master="local[2]", **arguments):
    with job(folder, master) as ssc:
        rows = ssc.kafkaStream(servers, given, "text", options=login)
        rows.toKafka(servers, made, format="text", options=login, **arguments)
        ssc.processAllAvailable()


def values(apache, topic):
    eventually(lambda: apache.is_settled(topic))
    return [message.value() for message in apache.messages(topic)]


@pytest.fixture
def topics(apache):
    given, made = apache.topic(), apache.topic()
    apache.send(given, "a")
    return given, made


@pytest.mark.parametrize(
    ("listener", "mechanism", "on_workers"),
    [("LOGIN", "PLAIN", False), ("LOGIN", "SCRAM-SHA-256", False), ("TLS", "SCRAM-SHA-512", True)],
)
def test_a_login_with_just_the_documented_rights(apache, topics, tmp_path, request, listener, mechanism, on_workers):
    (given, made), login = topics, new_login(apache, mechanism)
    allow(apache, login, ("read", "topic", given), ("write", "topic", made), *for_transactions(made))
    if listener == "TLS":
        login |= {"security.protocol": "SASL_SSL", "ssl.ca.location": str(apache.certificate)}
    master = request.getfixturevalue("client") if on_workers else "local[2]"
    with raises("KAFKA_ACCESS_DENIED", "refused the login", kind=InputError):
        copy(tmp_path, apache.address(listener), given, made, {**login, "sasl.password": "wrong"}, master)
    copy(tmp_path, apache.address(listener), given, made, login, master)
    assert values(apache, made) == [b"a"]


def test_a_certificate_that_is_not_trusted_is_named(apache, topics, tmp_path):
    login = {**new_login(apache, "PLAIN"), "security.protocol": "SASL_SSL"}
    with job(tmp_path) as ssc, raises("SERVICE_UNAVAILABLE", "certificate verify failed", kind=InputError):
        ssc.kafkaStream(apache.address("TLS"), topics[0], "text", options=login, timeout="3s").pprint()
        ssc.step()


def test_a_topic_that_may_not_be_read_is_named(apache, topics, tmp_path):
    (given, made), login = topics, new_login(apache)
    with raises("KAFKA_ACCESS_DENIED", f'denies access to topic "{given}"', kind=InputError):
        copy(tmp_path, apache.address("LOGIN"), given, made, login)


@pytest.mark.parametrize(("lacking", "said"), [(0, "Transactional Id auth"), (1, "Group auth"), (2, "Topic auth")])
def test_a_login_that_may_run_no_transaction_is_told_the_option(apache, topics, tmp_path, lacking, said):
    (given, made), login = topics, new_login(apache)
    rights = for_transactions(made)
    del rights[lacking]
    allow(apache, login, ("read", "topic", given), ("write", "topic", made), *rights)
    with raises("TRANSACTIONS_UNAVAILABLE", f'(?si){said}.*guarantee="at-least-once"'):
        copy(tmp_path, apache.address("LOGIN"), given, made, login)
    copy(tmp_path, apache.address("LOGIN"), given, made, login, guarantee="at-least-once")
    assert values(apache, made) == [b"a"]


def test_a_batch_that_may_not_be_written_is_sent_once_it_may(apache, topics, tmp_path):
    (given, made), login = topics, new_login(apache)
    allow(apache, login, ("read", "topic", given), *for_transactions(made))
    with raises("WRITE_FAILED", "Topic authorization failed"):
        copy(tmp_path, apache.address("LOGIN"), given, made, login)
    allow(apache, login, ("write", "topic", made))
    copy(tmp_path, apache.address("LOGIN"), given, made, login)
    assert values(apache, made) == [b"a"]
