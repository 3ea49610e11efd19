// A whole model's step, every rule's settings, helper threads, and checkpoints with metadata.

#include "check.h"

#define F32 PACELINE_F32
#define LARGE 40000

static const size_t both[] = {0, 1}, lens[] = {1, 1};
static const PacelinePrecision floats[] = {F32, F32};

// Tensors "a" and "b" of one weight each, in groups of their own at rates of 1 and 2.
static PacelineModelState *pair(void) {
  PacelineModelState *state;
  size_t group, tensor;
  OK(paceline_model_state_new(&state));
  OK(paceline_model_state_add_group(state, PACELINE_SGD, 1, FIELDS({PACELINE_MOMENTUM, 0.5}), NULL));
  OK(paceline_model_state_add_group(state, PACELINE_SGD, 2, NONE, &group));
  OK(paceline_model_state_add_tensor(state, "a", F32, 1, 0, NULL));
  OK(paceline_model_state_add_tensor(state, "b", F32, 1, group, &tensor));
  CHECK(group == 1 && tensor == 1);
  return state;
}

static void groups_clips_and_halves(void) {
  PacelineModelState *state = pair();
  float a = 0, b = 0, three = 3, four = 4, bad = NAN, moment;
  void *weights[] = {&a, &b};
  const void *gradients[] = {&three, &four};
  double norm, squares;
  uint64_t steps;
  OK(paceline_model_state_set_gradient_scale(state, 2));
  OK(paceline_model_state_set_clip(state, PACELINE_CLIP_GLOBAL_NORM, 1));
  OK(paceline_model_state_step(state, both, weights, floats, F32, gradients, lens, 2, 0, &norm));
  CHECK(norm == 10);
  NEAR(a, -0.6);
  NEAR(b, -1.6);

  // "b" alone, as if another rank had "a".
  OK(paceline_model_state_set_learning_rate(state, 1, 1));
  OK(paceline_model_state_measure(state, both + 1, F32, gradients + 1, lens, 1, &squares));
  OK(paceline_model_state_apply(state, both + 1, weights + 1, floats, F32, gradients + 1, lens, 1,
                                squares + 9, 0, &norm));
  CHECK(squares == 16 && norm == 10);
  NEAR(a, -0.6);
  NEAR(b, -2.4);
  CHECK(paceline_model_state_steps(state, 0, &steps) == PACELINE_OK && steps == 1);

  OK(paceline_model_state_moment(state, 0, 0, &moment, 1));
  NEAR(moment, 0.6);
  OK(paceline_model_state_set_moments(state, 0, (const float *[]){&four}, 1, 1));
  OK(paceline_model_state_set_steps(state, 0, 7));
  OK(paceline_model_state_set_group(
      state, 0, PACELINE_SGD, 1, FIELDS({PACELINE_MOMENTUM, 0.25}, {PACELINE_AVERAGE_DECAY, 0.5})));
  OK(paceline_model_state_set_clip(state, PACELINE_CLIP_NONE, 0));
  a = 0;
  OK(paceline_model_state_step(state, both, weights, floats, F32, gradients, lens, 1, 0, NULL));
  OK(paceline_model_state_averaged_weights(state, 0, &moment, 1));
  CHECK(a == -7 && moment == -3.5);
  CHECK(paceline_model_state_steps(state, 0, &steps) == PACELINE_OK && steps == 8);

  gradients[1] = &bad;
  FAILS(NON_FINITE, "\"b\"",
        paceline_model_state_step(state, both, weights, floats, F32, gradients, lens, 2, 0, NULL));
  CHECK(a == -7);
  OK(paceline_model_state_step(state, both, weights, floats, F32, gradients, lens, 2,
                               PACELINE_STEP_UNGUARDED, NULL));
  CHECK(isnan(b));
  paceline_model_state_free(state);
}

static void half_precision_adds_up(PacelinePrecision precision, uint16_t one, uint16_t half) {
  PacelineModelState *state = pair();
  const float gradient = 1.0f / 16384;
  size_t tensor;
  OK(paceline_model_state_add_tensor(state, "c", precision, 1, 1, &tensor));
  for (int step = 0; step < 4096; step++) {
    OK(paceline_model_state_step(state, &tensor, (void *[]){&one}, &precision, F32,
                                 (const void *[]){&gradient}, lens, 1, 0, NULL));
  }
  CHECK(one == half);
  paceline_model_state_free(state);
}

static float trained(PacelineRule rule, const PacelineField *fields, size_t count) {
  PacelineState *state;
  float weight = 1;
  OK(paceline_state_new(rule, 0.1, fields, count, 1, &state));
  for (int step = 0; step < 8; step++) {
    float gradient = step ? 0.01f * (float)(step - 5) : 0.7f;
    OK(paceline_state_step(state, &weight, F32, &gradient, 1, 0, NULL));
  }
  paceline_state_free(state);
  return weight;
}

static void each_setting_acts(void) {
  const struct {
    PacelineRule rule;
    PacelineField field;
  } cases[] = {
      {PACELINE_ADAM, {PACELINE_AMSGRAD, 1}},
      {PACELINE_ADAMW, {PACELINE_MOMENT_BITS, 16}},
      {PACELINE_ADAMW, {PACELINE_MOMENT_BITS, 8}},
      {PACELINE_ADAGRAD, {PACELINE_RATE_DECAY, 0.5}},
      {PACELINE_ADAGRAD, {PACELINE_INITIAL_SUM, 0.5}},
      {PACELINE_NADAM, {PACELINE_MOMENTUM_DECAY, 0.5}},
      {PACELINE_NADAM, {PACELINE_DECOUPLED_WEIGHT_DECAY, 1}},
      {PACELINE_RADAM, {PACELINE_DECOUPLED_WEIGHT_DECAY, 1}},
      {PACELINE_RADAM, {PACELINE_BETA1, 0.5}},
      {PACELINE_RMSPROP, {PACELINE_ALPHA, 0.5}},
      {PACELINE_RMSPROP, {PACELINE_CENTERED, 1}},
      {PACELINE_RMSPROP, {PACELINE_MOMENTUM, 0.5}},
      {PACELINE_LION, {PACELINE_BETA1, 0.5}},
      {PACELINE_LION, {PACELINE_MAXIMIZE, 1}},
  };
  for (size_t at = 0; at < sizeof cases / sizeof *cases; at++) {
    const PacelineField fields[] = {{PACELINE_WEIGHT_DECAY, 0.01}, cases[at].field};
    CHECK(trained(cases[at].rule, fields, 2) != trained(cases[at].rule, fields, 1));
  }
}

static int running_threads(void) {
  FILE *status = fopen("/proc/self/status", "r");
  char line[256];
  int count = 0;
  while (status && fgets(line, sizeof line, status)) sscanf(line, "Threads: %d", &count);
  if (status) fclose(status);
  return count;
}

// Each owner keeps the threads alive, and all three give the same bits with them.
static void threads_and_checkpoints(void) {
  static float a[LARGE], b[LARGE], gradient[LARGE];
  const size_t len = LARGE;
  const void *gradients[] = {gradient};
  PacelineThreads *threads[3];
  PacelineStoreBuilder *builder;
  PacelineStore *store;
  PacelineState *state;
  PacelineModelState *model;
  for (int at = 0; at < LARGE; at++) gradient[at] = (float)(at % 7) - 3;
  for (int at = 0; at < 3; at++) OK(paceline_threads_new(2, &threads[at]));
  const PacelineField fields[] = {{PACELINE_MOMENT_BITS, 8}, {PACELINE_AVERAGE_DECAY, 0.5}};
  OK(paceline_store_builder_new(&builder));
  OK(paceline_store_builder_tensor(builder, "w", &len, 1, a, len));
  OK(paceline_store_builder_optimizer(builder, PACELINE_ADAM, 0.1, fields, 2));
  OK(paceline_store_builder_threads(builder, threads[0]));
  OK(paceline_store_builder_build(builder, &store));
  paceline_store_builder_free(builder);
  OK(paceline_state_new(PACELINE_ADAM, 0.1, fields, 2, len, &state));
  OK(paceline_state_set_threads(state, threads[1]));
  OK(paceline_model_state_new(&model));
  OK(paceline_model_state_add_group(model, PACELINE_ADAM, 0.1, fields, 2, NULL));
  OK(paceline_model_state_add_tensor(model, "w", F32, len, 0, NULL));
  OK(paceline_model_state_set_threads(model, threads[2]));
  for (int at = 0; at < 3; at++) paceline_threads_free(threads[at]);
  // There is no count where there is no /proc.
  CHECK(running_threads() == 4 || running_threads() == 0);

  for (int step = 0; step < 2; step++) {
    OK(paceline_store_push(store, (const char *[]){"w"}, F32, gradients, &len, 1, NULL, NULL));
    OK(paceline_state_step(state, a, F32, gradient, len, 0, NULL));
    OK(paceline_model_state_step(model, both, (void *[]){b}, floats, F32, gradients, &len, 1, 0, NULL));
    OK(paceline_checkpoint_save("run", store, state, model, (const char *[]){"seed"},
                                (const char *[]){"42"}, 1));
    paceline_store_free(store);
    paceline_state_free(state);
    paceline_model_state_free(model);

    PacelineCheckpoint *checkpoint;
    char text[3];
    size_t size, tensor;
    OK(paceline_checkpoint_load("run", &checkpoint));
    OK(paceline_checkpoint_metadata(checkpoint, "seed", NULL, 0, &size));
    OK(paceline_checkpoint_metadata(checkpoint, "seed", text, size, NULL));
    CHECK(size == 3 && strcmp(text, "42") == 0);
    FAILS(CHECKPOINT, "epoch", paceline_checkpoint_metadata(checkpoint, "epoch", text, 3, NULL));
    OK(paceline_checkpoint_take_store(checkpoint, &builder));
    OK(paceline_checkpoint_take_state(checkpoint, &state));
    OK(paceline_checkpoint_take_model_state(checkpoint, &model));
    OK(paceline_store_builder_build(builder, &store));
    CHECK(paceline_model_state_index(model, "w", &tensor) == PACELINE_OK && tensor == 0);
    paceline_store_builder_free(builder);
    paceline_checkpoint_free(checkpoint);
  }

  PacelineSnapshot *snapshot, *averaged;
  const float *stored;
  OK(paceline_store_snapshot(store, &snapshot));
  OK(paceline_snapshot_get(snapshot, "w", &stored, NULL));
  CHECK(a[0] > 0.15 && !memcmp(a, b, sizeof a) && !memcmp(a, stored, sizeof a));
  OK(paceline_snapshot_averaged(snapshot, &averaged));
  OK(paceline_snapshot_get(averaged, "w", &stored, NULL));
  OK(paceline_model_state_averaged_weights(model, 0, b, len));
  CHECK(b[0] < a[0] && !memcmp(b, stored, sizeof b));
  paceline_snapshot_free(snapshot);
  paceline_snapshot_free(averaged);
  paceline_store_free(store);
  paceline_state_free(state);
  paceline_model_state_free(model);
}

int main(void) {
  groups_clips_and_halves();
  half_precision_adds_up(PACELINE_BF16, 0x3F80, 0x3F00);
  half_precision_adds_up(PACELINE_F16, 0x3C00, 0x3800);
  each_setting_acts();
  threads_and_checkpoints();
  return 0;
}
