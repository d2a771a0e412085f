import shutil
import subprocess
import sys
import time

import deltadeck
from tests.runs.conftest import Trainer, listed_steps, merge

FOLLOWER = """
import sys, deltadeck
for checkpoint in deltadeck.Run(sys.argv[1]).follow("evaluator", hold=sys.argv[2], poll="20ms"):
    print(checkpoint.step, flush=True)
    input()
"""


def start_follower(uri, hold):
    """A follower that works on each checkpoint until it is sent a line."""
    command = [sys.executable, "-c", FOLLOWER, uri, hold]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def drain(uri, name="evaluator"):
    return [checkpoint.step for checkpoint in deltadeck.Run(uri).follow(name, timeout="0s")]


def test_a_slow_follower_misses_nothing_also_across_its_own_death(trainer, folder_uri):
    trainer.train(1)
    seen = []
    for _ in range(2):
        with start_follower(folder_uri, "10m") as follower:
            for turn in range(3):
                if turn:
                    follower.stdin.write(b"\n")
                seen.append(int(follower.stdout.readline()))
                trainer.train(2)
                merge(folder_uri)
                assert deltadeck.load(folder_uri, seen[-1])["table"][0, 0] == seen[-1]
            follower.kill()
        merge(folder_uri)
    assert seen == [1, 2, 3, 3, 4, 5]  # The one that it died on comes again.
    assert listed_steps(folder_uri) == drain(folder_uri) == list(range(5, 14))
    merge(folder_uri)
    assert listed_steps(folder_uri) == [13]


def test_a_hold_outlasts_slow_work_but_not_the_follower(trainer, folder_uri, caplog):
    trainer.train(4)
    with start_follower(folder_uri, "3s") as follower:
        follower.stdin.write(b"\n")
        assert [int(follower.stdout.readline()) for _ in range(2)] == [1, 2]
        time.sleep(4)
        merge(folder_uri)
        assert listed_steps(folder_uri) == [2, 3, 4]
        follower.kill()
    time.sleep(3)
    merge(folder_uri)
    assert listed_steps(folder_uri) == drain(folder_uri) == [4]
    assert "2 checkpoint(s) before step 4 are gone" in caplog.text


def test_a_follower_holds_from_the_call_on_and_may_come_before_its_trainer(pod, folder_uri):
    checkpoints = deltadeck.Run(folder_uri).follow("early", timeout="0s")
    trainer = Trainer(folder_uri)
    with trainer.ckpt:
        trainer.train(3)
    merge(folder_uri)
    assert [checkpoint.step for checkpoint in checkpoints] == [1, 2, 3]
    assert drain(folder_uri, "early") == []
    assert drain(folder_uri, "another") == [1, 2, 3]


def test_a_step_saved_twice_comes_once_and_one_trained_twice_comes_again(trainer, folder_uri):
    trainer.train(2)
    trainer.ckpt.save(keep=False)
    trainer.train(1)
    assert drain(folder_uri) == [1, 2, 3]
    trainer.ckpt.save(keep=False)
    trainer.ckpt.wait()
    assert drain(folder_uri) == []
    trainer.ckpt.restore(2)
    trainer.train(2)
    assert drain(folder_uri) == [3, 4]


def test_a_follower_waits_for_its_store_and_begins_again_in_a_new_one(folder_uri):
    def train(steps):
        trainer = Trainer(folder_uri)
        with trainer.ckpt:
            trainer.train(steps)

    train(1)
    with start_follower(folder_uri, "10m") as follower:
        assert int(follower.stdout.readline()) == 1
        shutil.rmtree(folder_uri)
        follower.stdin.write(b"\n\n")
        train(2)
        assert [int(follower.stdout.readline()) for _ in range(2)] == [1, 2]
        follower.kill()
