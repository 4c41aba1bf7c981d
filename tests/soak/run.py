"""`scripts/soak`: agents work against real service processes while those are killed and frozen."""

import argparse
import asyncio
import json
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil
import uvloop

from tests.soak import checks
from tests.soak.agents import Agent
from tests.soak.faults import SURVIVOR, Faults
from tests.soak.stack import Stack

MEASURED = ("edge", "toolbroker", SURVIVOR)
REST_SECONDS = 5


async def soak(folder, num_agents, seconds, seed):
    stack, attempts, stop = Stack(folder, num_agents), [], asyncio.Event()
    agents = [Agent(number, seed, stack.url, attempts) for number in range(num_agents)]
    samples = defaultdict(list)
    async with stack.running():
        before = _descriptors(stack)
        faults = Faults(stack, agents, seconds, seed)
        async with asyncio.TaskGroup() as tasks:
            for agent in agents:
                tasks.create_task(agent.run(stop))
            tasks.create_task(_sample_memory(stack, samples, stop))
            await faults.run()
            stop.set()
        turns_at_rest, after = await _turns_at_rest(stack), _descriptors(stack)
        halfway = (faults.done[0].started_at + time.monotonic()) / 2
        megabytes = {
            name: [mb for at, mb in samples[stack.processes[name].pid] if at > halfway] for name in MEASURED
        }
        statuses = {name: await stack.stop(name, signal.SIGTERM) for name in stack.processes}
    return checks.Evidence(
        attempts,
        faults.done,
        stack.lines("journal"),
        [json.loads(line) for line in stack.lines("audits")],
        megabytes,
        {name: (before[name], after[name]) for name in MEASURED},
        turns_at_rest,
        statuses,
        {name: stack.lines(f"{name}.log") for name in stack.processes},
    )


def _descriptors(stack):
    return {name: psutil.Process(stack.processes[name].pid).num_fds() for name in MEASURED}


async def _sample_memory(stack, samples, stop):
    """A process counts from its first answer on, since it grows while it starts."""
    while not stop.is_set():
        await asyncio.sleep(0.25)
        for name in MEASURED:
            if name not in stack.changing:
                process = psutil.Process(stack.processes[name].pid)
                samples[process.pid].append((time.monotonic(), process.memory_info().rss / 1e6))


async def _turns_at_rest(stack):
    deadline = time.monotonic() + REST_SECONDS
    while True:
        turns = sum(each["running"] + each["waiting"] for each in (await stack.worker_figures()).values())
        if not turns or time.monotonic() > deadline:
            return turns
        await asyncio.sleep(0.1)


def summary(evidence):
    errors = [attempt.error for attempt in evidence.attempts if attempt.error]
    return {
        "requests": len(evidence.attempts),
        "whole answers": len(evidence.whole),
        "retryable errors": sum(error.is_retryable for error in errors),
        "errors after a server-side call": sum(not error.is_retryable for error in errors),
        "dropped by the client": sum(attempt.cut == "dropped" for attempt in evidence.attempts),
        "tool runs": len(evidence.journal),
        "faults": Counter(f"{fault.kind} {fault.target}" for fault in evidence.faults),
        "commonest errors": dict(Counter(error.message[:90] for error in errors).most_common(8)),
        "growth in MB": checks.growth_mb(evidence),
        "descriptors before and after": {name: str(pair) for name, pair in evidence.descriptors.items()},
        "page audits": len(evidence.audits),
    }


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__.partition(": ")[2])
    parser.add_argument("--agents", type=int, default=64, help="default: 64")
    parser.add_argument("--minutes", type=float, default=10, help="default: 10")
    parser.add_argument("--seed", type=int, default=0, help="for the agents' and the faults' choices")
    arguments = parser.parse_args()
    if arguments.agents < 4 or not arguments.minutes > 0:
        parser.error("it needs an agent for each of the 4 APIs, and some time")
    folder = Path(tempfile.mkdtemp(prefix="soak"))
    print(f"The services' logs are in {folder}, which is kept if the soak fails.", file=sys.stderr)
    evidence = uvloop.run(soak(folder, arguments.agents, 60 * arguments.minutes, arguments.seed))
    print(json.dumps(summary(evidence), indent=2))
    failures = checks.failures(evidence)
    for check in checks.CHECKS:
        cases = failures.get(check.__name__, [])
        print(f"{f'FAILED {len(cases)} times' if cases else 'ok'}: {check.__name__.replace('_', ' ')}")
        for case in cases[:3]:
            print(f"    {case}")
    if failures:
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
