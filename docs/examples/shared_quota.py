"""Four processes write records, and together stay within one quota.

Run it with RATELIMITLY_AUTH_KEY set to a store that they can share, such as redis://localhost.
"""

import time
from concurrent.futures import ProcessPoolExecutor

from ratelimitly import Limit
from ratelimitly.blocking import Client
from ratelimitly.sink import Quota, SinkWriter

PROCESSES = 4
RECORDS_EACH = 100
INGEST = Limit("ingest", "200/second")


def produce(worker):
    """Returns when it began, and when each record was sent."""
    began, sent = time.time(), {}

    def send(batch):  # a real one would post the batch, and return the records to try again
        sent.update(dict.fromkeys(batch, time.time()))

    with Client() as client:
        quota = Quota(client, INGEST, on_no_decision="wait")
        with SinkWriter(send, quota=quota) as writer:
            for number in range(RECORDS_EACH):
                writer.write(f"worker {worker} record {number}")
    return began, sent


def main():
    with ProcessPoolExecutor(PROCESSES) as pool:
        beginnings, sent = zip(*pool.map(produce, range(PROCESSES)), strict=True)
    seconds = [at - min(beginnings) for each in sent for at in each.values()]
    print(f"records sent: {len(seconds)}")
    print(f"in the first second: {sum(each < 1 for each in seconds)}")


if __name__ == "__main__":
    main()
