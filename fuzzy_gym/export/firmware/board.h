/* The little that the example needs from a Cortex-M. Output goes to a debugger or to QEMU. */
#ifndef BOARD_H
#define BOARD_H

#include <stdint.h>

void board_print(const char *text);
void board_print_number(const char *label, uint32_t number);
void board_start_clock(void);
uint64_t board_ticks(void);

#endif
