/* All that a product needs. It is linked alone too, to measure the policy's share of the flash. */
#include "act.h"

#ifdef POLICY_STATE_BYTES
static policy_state_t state; /* starts as zeros, as policy_reset leaves it */
#endif

int act(const input_t *observation, output_t *action)
{
#if defined POLICY_STATE_BYTES && defined POLICY_INTEGER
    return policy_step_fixed(&state, observation, action);
#elif defined POLICY_STATE_BYTES
    return policy_step(&state, observation, action);
#elif defined POLICY_INTEGER
    return policy_act_fixed(observation, action);
#else
    return policy_act(observation, action);
#endif
}
