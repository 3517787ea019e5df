# Builds an exported policy for two Cortex-M boards and runs its self-test under QEMU:
#
#     make POLICY=policy.h        (or add the goal m0 or m4; from elsewhere, name this file with -f)
#
# On Debian it needs gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm. The goal avr
# builds the Arduino sketch for an Uno instead, with gcc-avr, avr-libc, arduino-core-avr and simavr.

export POLICY = policy.h
export BUILD = build/firmware
export SOURCE := $(dir $(MAKEFILE_LIST))

m0: CPU = -mcpu=cortex-m0
m0: MEMORY = -Wl,--defsym=flash_size=256K,--defsym=ram_size=16K
m0: MACHINE = microbit
m4: CPU = -mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16
m4: MEMORY = -Wl,--defsym=flash_size=4M,--defsym=ram_size=64K
m4: MACHINE = mps2-an386

OUT = "$$BUILD/$@"
COMPILE = arm-none-eabi-gcc -std=c99 -Os -mthumb $(CPU) -I $(OUT) -ffunction-sections \
	-fdata-sections -Wall -Wextra -Wconversion -Werror
LINK = $(COMPILE) $(MEMORY) -T "$$SOURCE/link.ld" -nostartfiles --specs=nano.specs -Wl,--gc-sections
# -icount ties the board's clock to the instruction count, which main.c then reads off.
EMULATE = qemu-system-arm -machine $(MACHINE) -icount shift=4 -display none -monitor none \
	-serial none -chardev stdio,id=console -semihosting-config enable=on,chardev=console

export ARDUINO = /usr/share/arduino/hardware/arduino/avr
CORE = "$$ARDUINO/cores/arduino"
AVR = avr-gcc -mmcu=atmega328p -Os -I $(OUT) -ffunction-sections -fdata-sections -Wl,--gc-sections
SKETCH = $(AVR) -DF_CPU=16000000L -I $(CORE) -I "$$ARDUINO/variants/standard"
CORE_FILES = main.cpp HardwareSerial.cpp HardwareSerial0.cpp Print.cpp abi.cpp wiring.c hooks.c

.PHONY: all m0 m4 avr
all: m0 m4

m0 m4:
	@echo "Cortex-$(subst m,M,$@), emulated as $(MACHINE)"
	@mkdir -p $(OUT) && cp -- "$$POLICY" $(OUT)/policy.h
	@$(COMPILE) -c "$$SOURCE/act.c" -o $(OUT)/act.o
	@$(LINK) $(OUT)/act.o -lm -Wl,--entry=act -o $(OUT)/act.elf
	@$(LINK) $(OUT)/act.o "$$SOURCE/main.c" "$$SOURCE/board.c" -lm -o $(OUT)/firmware.elf
	@arm-none-eabi-size -A $(OUT)/act.o | awk '/^\.text/ { n += $$2 } END { print "code bytes:", n }'
	@arm-none-eabi-size $(OUT)/act.elf | \
		awk 'NR == 2 { print "flash bytes:", $$1 + $$2; print "static RAM bytes:", $$2 + $$3 }'
	@$(EMULATE) -kernel $(OUT)/firmware.elf < /dev/null

avr:
	@echo "ATmega328P at 16 MHz, emulated by simavr"
	@mkdir -p $(OUT) && cp -- "$$POLICY" $(OUT)/policy.h
	@$(AVR) -std=c99 -Wall -Wextra -Wconversion -Werror "$$SOURCE/act.c" -nostartfiles \
		-Wl,--entry=act -lm -o $(OUT)/act.elf
	@avr-size $(OUT)/act.elf | \
		awk 'NR == 2 { print "flash bytes:", $$1 + $$2; print "static RAM bytes:", $$2 + $$3 }'
	@$(SKETCH) -std=gnu++11 -Wall -Wextra -Werror -include Arduino.h -x c++ \
		-c "$$SOURCE/arduino/arduino.ino" -o $(OUT)/sketch.o
	@for file in $(CORE_FILES); do test -e $(OUT)/$$file.o || \
		$(SKETCH) -w -std=gnu++11 -c $(CORE)/$$file -o $(OUT)/$$file.o || exit; done
	@$(AVR) $(OUT)/sketch.o $(CORE_FILES:%=$(OUT)/%.o) -lm -o $(OUT)/sketch.elf
	@timeout 60 simavr -m atmega328p -f 16000000 $(OUT)/sketch.elf 2>&1 | \
		grep -aoE '(self-test|microseconds): [A-Za-z0-9]+' | tee $(OUT)/serial.txt
	@grep -q microseconds $(OUT)/serial.txt
