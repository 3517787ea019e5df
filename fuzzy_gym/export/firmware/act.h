/* One way to call any exported policy: in floats or integers, with or without memory. */
#ifndef ACT_H
#define ACT_H

#include "policy.h"

#ifdef POLICY_INTEGER
typedef int16_t input_t;
typedef policy_fixed_action_t output_t;
#else
typedef float input_t;
typedef policy_action_t output_t;
#endif

int act(const input_t *observation, output_t *action);

#endif
