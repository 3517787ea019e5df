/* Runs the policy's self-test, then measures its stack and instructions on the test vectors. */
#define POLICY_SELF_TEST
#include "act.h"
#include "board.h"

#define PAINTED_WORDS 2048
#define PAINT 0xc0dec0deu
#define CALIBRATION_LOOPS 100000u

static output_t action[POLICY_ACTION_DIM];

/* Paints the free stack, acts, and looks how deep the paint was disturbed. */
static inline uint32_t stack_bytes(const input_t *observation)
{
    volatile uint32_t *top;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    for (int32_t depth = 1; depth <= PAINTED_WORDS; depth++) top[-depth] = PAINT;
    act(observation, action);
    int32_t depth = PAINTED_WORDS;
    while (depth > 0 && top[-depth] == PAINT) depth--;
    return 4 * (uint32_t)depth;
}

/* Times one action against a loop of two instructions. Exact only where, as under QEMU's -icount,
 * every instruction takes the same time; on a board, board_ticks() counts cycles. */
static inline uint32_t instructions(const input_t *observation)
{
    uint32_t loops = CALIBRATION_LOOPS;
    const uint64_t start = board_ticks();
    const uint64_t after_nothing = board_ticks();
    act(observation, action);
    const uint64_t after_act = board_ticks();
    __asm__ volatile(".syntax unified\n1: subs %0, #1\nbne 1b" : "+l"(loops) : : "cc");
    const uint64_t after_loop = board_ticks();
    const uint64_t overhead = after_nothing - start;
    return (uint32_t)((after_act - after_nothing - overhead) * 2 * CALIBRATION_LOOPS
                      / (after_loop - after_act - overhead));
}

int main(void)
{
    const int failures = policy_self_test();
    board_print(failures ? "self-test: FAILED\n" : "self-test: passed\n");
#if POLICY_TEST_VECTORS
    uint32_t deepest = 0, slowest = 0;
    for (int32_t test = 0; test < POLICY_TEST_VECTORS; test++) {
        const uint32_t bytes = stack_bytes(policy_test_vectors[test].observation);
        if (bytes > deepest) deepest = bytes;
    }
    board_start_clock(); /* only now, as its interrupts use the stack too */
    for (int32_t test = 0; test < POLICY_TEST_VECTORS; test++) {
        const uint32_t count = instructions(policy_test_vectors[test].observation);
        if (count > slowest) slowest = count;
    }
    board_print_number("stack bytes: ", deepest);
    board_print_number("instructions: ", slowest);
#endif
    return failures;
}
