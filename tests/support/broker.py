"""A single-node Apache Kafka 4 in KRaft mode, from its Maven artifact."""

import hashlib
import os
import subprocess
import uuid
from contextlib import closing
from pathlib import Path

from filelock import FileLock
from kafka import KafkaAdminClient, KafkaProducer
from kafka.errors import KafkaError

from tests.support.processes import Process, eventually, free_port, need

POM = Path(__file__).parent / "kafka" / "pom.xml"
USER, PASSWORD = "calmon", "broker-test-password"


def _jars():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "calmon-tests"
    folder = cache / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:12]}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        if not (folder / "complete").exists():
            goal = ["dependency:copy-dependencies", "-DincludeScope=runtime", f"-DoutputDirectory={folder}"]
            subprocess.run(
                [need("mvn"), "--batch-mode", "--quiet", "-Dstyle.color=never", "-f", POM, *goal], check=True
            )
            (folder / "complete").touch()
    return f"{folder}/*"


class Broker(Process):
    """It has a plain listener, and one that takes SASL over TLS with the certificate in `ca_file`."""

    def __init__(self, folder):
        java = [need("java"), "-Xmx768m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", _jars()]
        self.address, self.secure_address, controller = (f"127.0.0.1:{free_port()}" for _ in range(3))
        pipeline, self.ca_file = folder / "broker.p12", folder / "ca.pem"
        keytool = [need("keytool"), "-keystore", pipeline, "-storepass", PASSWORD, "-alias", "broker"]
        for step in (
            ["-genkeypair", "-keyalg", "EC", "-dname", "CN=test", "-ext", "san=ip:127.0.0.1"],
            ["-exportcert", "-rfc", "-file", self.ca_file],
        ):
            subprocess.run([*keytool, *step], check=True, capture_output=True)
        login = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'
        listeners = f"PLAINTEXT://{self.address},SASL_SSL://{self.secure_address}"
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"{listeners},CONTROLLER://{controller}",
            "advertised.listeners": listeners,
            "listener.security.protocol.map": "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL",
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": login,
            "ssl.keystore.location": pipeline,
            "ssl.keystore.password": PASSWORD,
            "log.dirs": folder / "data",
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.min.isr": 1,
            "group.initial.rebalance.delay.ms": 0,
            "broker.session.timeout.ms": 4000,
            "broker.heartbeat.interval.ms": 500,
        }
        properties = folder / "server.properties"
        properties.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        storage = ["kafka.tools.StorageTool", "format", "--cluster-id=calmonTestCluster00000", "--config", properties]
        subprocess.run([*java, *storage], check=True, capture_output=True)
        super().__init__([*java, "kafka.Kafka", properties], folder / "broker.log", cwd=folder)

    def start(self):
        super().start()
        eventually(self._answers, 120, 0.5)
        return self

    def _answers(self):
        try:
            with self.admin() as admin:
                return admin.describe_cluster()["brokers"]
        except KafkaError:
            return False

    def admin(self):
        return closing(KafkaAdminClient(bootstrap_servers=self.address, bootstrap_timeout_ms=2000))

    def create(self, *topics, partitions=2):
        with self.admin() as admin:
            admin.create_topics(
                {topic: {"num_partitions": partitions, "replication_factor": 1} for topic in topics},
                wait_for_metadata=True,
            )

    def topics(self, create=True):
        """Fresh inference and feedback topics, and the config that reads them."""
        names = [f"{stream}-{uuid.uuid4().hex[:8]}" for stream in ("inference", "feedback")]
        if create:
            self.create(*names)
        config = (
            f'[kafka]\nbrokers = ["{self.address}"]\ninference_topic = "{names[0]}"\nfeedback_topic = "{names[1]}"\n'
            f'group = "{names[0]}"\n'
        )
        return *names, config

    def producer(self, **options):
        return closing(
            KafkaProducer(bootstrap_servers=self.address, **{"linger_ms": 50, "batch_size": 500_000} | options)
        )

    def send(self, topic, values, partition=None, **options):
        with self.producer(**options) as producer:
            count = len(producer.partitions_for(topic))
            for start in range(0, len(values), 20_000):
                sent = [
                    producer.send(topic, value, partition=i // 500 % count if partition is None else partition)
                    for i, value in enumerate(values[start : start + 20_000], start)
                ]
                producer.flush()
                assert all(future.succeeded() for future in sent)
