"""Constants on the chips that keep them out of RAM only on request: AVR and ESP8266."""

import subprocess

import pytest

from fuzzy_gym.export import render_header
from fuzzy_gym.runtime import partitions
from fuzzy_gym.runtime.policy import Policy
from tests.export.policies import (
    CALLER,
    TORQUE,
    WARNINGS,
    Maker,
    box,
    installed,
    make_integer,
    make_policy,
)

MEGA = "avr-gcc -mmcu=atmega2560 -std=c99 -Os"
SELF_TEST = "-DPOLICY_SELF_TEST"

# Stands in for the Arduino core's header. Its readers refuse an address outside the flash.
PGMSPACE = """
#pragma once
#include <stdlib.h>
#define PROGMEM __attribute__((section("irom")))
extern const char __start_irom[], __stop_irom[];
static const void *in_flash(const void *address)
{
    if ((const char *)address < __start_irom || (const char *)address >= __stop_irom) abort();
    return address;
}
#define pgm_read_byte(address) (*(const uint8_t *)in_flash(address))
#define pgm_read_word(address) (*(const uint16_t *)in_flash(address))
#define pgm_read_dword(address) (*(const uint32_t *)in_flash(address))
#define pgm_read_float(address) (*(const float *)in_flash(address))
#define memcpy_P(to, from, size) memcpy(to, in_flash(from), size)
"""


def compile_policy(policy, folder, command, *flags):
    (folder / "main.c").write_text(render_header(policy) + CALLER)
    words = [*installed(command), *flags, "-c", "main.c"]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True)


def table_of(cells, format):
    return Policy(box(1), partitions.Lattice((cells,), (0,)), Maker(format).dense(cells, 1), TORQUE)


def network_of(features, widths):
    return Policy(box(features), *Maker("float32").network(features, widths, TORQUE))


@pytest.mark.parametrize(
    ("policy", "flags", "reason"),
    [
        (table_of(32767, "int8"), [SELF_TEST], None),
        (table_of(32768, "int8"), [], "32768 bytes, and AVR allows 32767"),
        (table_of(8192, "float32"), [], "32768 bytes, and AVR allows 32767"),
        (network_of(80, (80, 80)), [SELF_TEST], None),
        (network_of(80, (80, 80, 80)), [], "the 64 kB that pgm_read reaches"),
        (network_of(600, (1,)), [], None),
        (network_of(600, (1,)), [SELF_TEST], "Leave POLICY_SELF_TEST undefined"),
    ],
)
def test_what_an_avr_cannot_hold_says_why(policy, flags, reason, tmp_path):
    built = compile_policy(policy, tmp_path, MEGA, *flags)
    errors = [line for line in built.stderr.splitlines() if "error:" in line]
    if reason:
        assert "#error" in errors[0]
        assert reason in errors[0]
    else:
        assert built.returncode == 0, built.stderr


@pytest.mark.parametrize("make", [make_policy, make_integer])
@pytest.mark.parametrize("kind", ["rules", "odd network", "sparse"])
def test_on_an_esp8266_every_array_is_in_flash(make, kind, tmp_path):
    (tmp_path / "pgmspace.h").write_text(PGMSPACE)
    text = render_header(make(kind, "int4" if kind == "odd network" else "int8"))
    (tmp_path / "main.c").write_text(text + "int main(void) { return policy_self_test(); }\n")
    command = [*installed("gcc -std=c99 -I. -DESP8266"), SELF_TEST, *WARNINGS, "main.c", "-lm"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"]).returncode == 0
    symbols = subprocess.check_output(["objdump", "-t", tmp_path / "a.out"], text=True)
    arrays = [line for line in symbols.splitlines() if " O " in line and " policy_" in line]
    assert len(arrays) > 2
    assert all(" irom" in line for line in arrays)
