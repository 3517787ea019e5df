#include "board.h"

#define CPACR (*(volatile uint32_t *)0xe000ed88)
#define SYSTICK_CONTROL (*(volatile uint32_t *)0xe000e010)
#define SYSTICK_RELOAD (*(volatile uint32_t *)0xe000e014)
#define SYSTICK_VALUE (*(volatile uint32_t *)0xe000e018)
#define SYSTICK_PERIOD 0x1000000u

/* From Arm's semihosting specification. */
enum { WRITE_STRING = 0x04, EXIT = 0x18, EXIT_SUCCEEDED = 0x20026, EXIT_FAILED = 0x20023 };

extern uint32_t stack_top, data_image[], data_start[], data_end[], bss_start[], bss_end[];
int main(void);

static volatile uint32_t periods;

static void semihost(uint32_t operation, uintptr_t argument)
{
    register uint32_t r0 __asm__("r0") = operation;
    register uintptr_t r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

void board_print(const char *text)
{
    semihost(WRITE_STRING, (uintptr_t)text);
}

void board_print_number(const char *label, uint32_t number)
{
    char digits[] = "4294967295\n", *first = digits + 10;
    do *--first = (char)('0' + number % 10);
    while (number /= 10);
    board_print(label);
    board_print(first);
}

void board_start_clock(void)
{
    SYSTICK_RELOAD = SYSTICK_PERIOD - 1;
    SYSTICK_VALUE = 0;
    SYSTICK_CONTROL = 7; /* enabled, interrupting, on the processor's clock */
    while (SYSTICK_VALUE == 0) {}
}

uint64_t board_ticks(void)
{
    uint32_t whole, remaining;
    do {
        whole = periods;
        remaining = SYSTICK_VALUE;
    } while (whole != periods);
    return (uint64_t)whole * SYSTICK_PERIOD + (SYSTICK_PERIOD - remaining) % SYSTICK_PERIOD;
}

static void on_systick(void)
{
    periods++;
}

static void on_fault(void)
{
    board_print("FAULT\n");
    semihost(EXIT, EXIT_FAILED);
}

void on_reset(void)
{
#ifdef __ARM_FP
    CPACR |= 0xfu << 20; /* switches the floating-point unit on */
    __asm__ volatile("dsb; isb");
#endif
    const uint32_t *image = data_image;
    for (uint32_t *word = data_start; word < data_end; word++) *word = *image++;
    for (uint32_t *word = bss_start; word < bss_end; word++) *word = 0;
    semihost(EXIT, main() == 0 ? EXIT_SUCCEEDED : EXIT_FAILED);
}

__attribute__((section(".vectors"), used)) static const uintptr_t vectors[16] = {
    [0] = (uintptr_t)&stack_top,
    [1] = (uintptr_t)on_reset,
    [2] = (uintptr_t)on_fault,
    [3] = (uintptr_t)on_fault,
    [15] = (uintptr_t)on_systick,
};
