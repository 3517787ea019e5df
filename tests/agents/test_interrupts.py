import signal

import pytest
from stable_baselines3.common.callbacks import BaseCallback

from fuzzy_gym.agents import CDRL


@pytest.mark.parametrize(("presses", "finished_steps"), [(1, 5), (2, 4)])
def test_ctrl_c_waits_for_the_end_of_the_step_unless_repeated(presses, finished_steps):
    class Press(BaseCallback):
        finished = 0

        def _on_step(self):
            for _ in range(presses * (self.n_calls == 5)):
                signal.raise_signal(signal.SIGINT)
            self.finished += 1
            return True

    press, before = Press(), signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        CDRL("TablePolicy", "ChainWalk-v0", seed=0).learn(100, press)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert press.finished == finished_steps


def test_sigterm_waits_too_even_when_timeout_sends_it_twice():
    def terminate(*_):
        for _ in range(2 * (model.num_timesteps == 5)):
            signal.raise_signal(signal.SIGTERM)
        finished.append(model.num_timesteps)
        return True

    model, finished = CDRL("TablePolicy", "ChainWalk-v0", seed=0), []
    with pytest.raises(KeyboardInterrupt):
        model.learn(100, terminate)
    assert finished == [1, 2, 3, 4, 5]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_handler_of_the_programs_own_is_left_alone():
    seen = []
    before = signal.signal(signal.SIGTERM, lambda number, _: seen.append(number))
    try:
        model = CDRL("TablePolicy", "ChainWalk-v0", seed=0)
        model.learn(3, lambda *_: signal.raise_signal(signal.SIGTERM) or True)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [signal.SIGTERM] * 3
