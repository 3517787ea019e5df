// Runs an exported policy at a fixed rate. Copy policy.h next to this file, and fill in
// readSensors and driveMotors. As it stands it replays the header's test vectors, and then stops.
#define POLICY_SELF_TEST
#include "policy.h"

#include <avr/sleep.h>

const unsigned long PERIOD_MICROSECONDS = 20000;  // the control period in policy.h's first lines

#ifdef POLICY_INTEGER
typedef int16_t Input;  // a value times its POLICY_SCALE_
typedef policy_fixed_action_t Action;
#else
typedef float Input;
typedef policy_action_t Action;
#endif

#ifdef POLICY_STATE_BYTES
policy_state_t state;
#endif
unsigned long due, slowest;
int steps;

void readSensors(Input *observation) {
#if POLICY_TEST_VECTORS
  policy_test_t test;
  policy_load_test(steps, &test);
  memcpy(observation, test.observation, sizeof test.observation);
#else
  memset(observation, 0, POLICY_OBS_DIM * sizeof *observation);
#endif
}

void driveMotors(const Action *action) {
  static volatile Action motors[POLICY_ACTION_DIM];
  for (int i = 0; i < POLICY_ACTION_DIM; i++) motors[i] = action[i];
  (void)motors;
}

// Switch the motors off here.
void halt() {
  Serial.flush();
  noInterrupts();
  for (;;) sleep_mode();
}

__attribute__((noinline)) int act(const Input *observation, Action *action) {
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

void setup() {
  Serial.begin(115200);
  if (policy_self_test() != 0) {
    Serial.println(F("self-test: FAILED"));
    halt();
  }
  Serial.println(F("self-test: passed"));
#ifdef POLICY_STATE_BYTES
  policy_reset(&state);
#endif
  due = micros();
}

void loop() {
  if ((long)(micros() - due) < 0) return;
  due += PERIOD_MICROSECONDS;

  Input observation[POLICY_OBS_DIM];
  Action action[POLICY_ACTION_DIM];
  readSensors(observation);
  const unsigned long start = micros();
  if (act(observation, action) != 0) halt();  // a sensor gave NaN or infinity
  const unsigned long taken = micros() - start;
  if (taken > slowest) slowest = taken;
  driveMotors(action);

  if (++steps >= POLICY_TEST_VECTORS) {
    Serial.print(F("microseconds: "));
    Serial.println(slowest);
    halt();
  }
}
