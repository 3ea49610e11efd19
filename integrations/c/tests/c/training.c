// Stores and states. Each expected value follows from its rule by hand.

#include "check.h"

static PacelineStore *build(PacelineStoreBuilder *builder) {
  PacelineStore *store;
  OK(paceline_store_builder_build(builder, &store));
  paceline_store_builder_free(builder);
  return store;
}

static float first(const PacelineStore *store, const char *name) {
  PacelineSnapshot *snapshot;
  float values[2];
  OK(paceline_store_snapshot(store, &snapshot));
  OK(paceline_snapshot_copy(snapshot, name, PACELINE_F32, values, 2));
  paceline_snapshot_free(snapshot);
  return values[0];
}

// Pushes (3, 0) for "w" and (4, 0) for "b", and gives the version.
static uint64_t push_both(const PacelineStore *store) {
  const void *gradients[] = {(float[]){3, 0}, (float[]){4, 0}};
  uint64_t version;
  double norm;
  OK(paceline_store_push(store, (const char *[]){"w", "b"}, PACELINE_F32, gradients,
                         (size_t[]){2, 2}, 2, &version, &norm));
  CHECK(norm == 5);
  return version;
}

static void settings(void) {
  const PacelineClip clips[] = {PACELINE_CLIP_NONE, PACELINE_CLIP_GLOBAL_NORM,
                                PACELINE_CLIP_TENSOR_NORM, PACELINE_CLIP_VALUE};
  const double clipped[] = {-3, -1.2, -2, -2};
  PacelineStoreBuilder *builder;
  PacelineStore *store;
  for (int i = 0; i < 4; i++) {
    builder = zeros();
    OK(paceline_store_builder_clip(builder, clips[i], 2));
    store = build(builder);
    CHECK(push_both(store) == 1);
    NEAR(first(store, "w"), clipped[i]);
    paceline_store_free(store);
  }

  builder = zeros();
  OK(paceline_store_builder_group(builder, (const char *[]){"b"}, 1, PACELINE_SGD, 0.5, NONE));
  OK(paceline_store_builder_cosine(builder, 3, 0.25, 2));
  store = build(builder);
  push_both(store);
  CHECK(first(store, "w") == -1.5 && first(store, "b") == -1);
  push_both(store);
  push_both(store);
  OK(paceline_store_set_learning_rate(store, 4));
  float before = first(store, "w");
  push_both(store);
  NEAR(first(store, "w"), before - 3);
  paceline_store_free(store);
}

// The weight after two steps from 1 at a rate of 0.5, with the gradients 1 and 2.
static float two_steps(PacelineRule rule, const PacelineField *fields, size_t count) {
  PacelineState *state;
  float weight = 1;
  OK(paceline_state_new(rule, 0.5, fields, count, 1, &state));
  for (float gradient = 1; gradient <= 2; gradient++) {
    OK(paceline_state_step(state, &weight, PACELINE_F32, &gradient, 1, 0, NULL));
  }
  paceline_state_free(state);
  return weight;
}

static void rules(void) {
  const PacelineField momentum = {PACELINE_MOMENTUM, 0.5}, decay = {PACELINE_WEIGHT_DECAY, 1};
  const PacelineField beta1 = {PACELINE_BETA1, 0}, beta2 = {PACELINE_BETA2, 0};
  const PacelineField eps = {PACELINE_EPS, 1};
  NEAR(two_steps(PACELINE_SGD, NONE), -0.5);
  NEAR(two_steps(PACELINE_SGD, FIELDS(decay)), -1);
  NEAR(two_steps(PACELINE_SGD, FIELDS(momentum)), -0.75);
  NEAR(two_steps(PACELINE_SGD, FIELDS(momentum, {PACELINE_DAMPENING, 0.5})), -0.25);
  NEAR(two_steps(PACELINE_SGD, FIELDS(momentum, {PACELINE_NESTEROV, 1})), -1.375);
  NEAR(two_steps(PACELINE_ADAM, FIELDS(beta1)), 0.5 - 1 / sqrt(4.999 / 1.999));
  NEAR(two_steps(PACELINE_ADAM, FIELDS(beta2)), 0.5 - 0.25 * 2.9 / 1.9);
  NEAR(two_steps(PACELINE_ADAM, FIELDS(beta1, beta2, eps)), 0.75 - 1.0 / 3);
  NEAR(two_steps(PACELINE_ADAM, FIELDS(beta1, beta2, decay)), 0);
  NEAR(two_steps(PACELINE_ADAMW, FIELDS(beta1, beta2, decay)), -0.5);
  NEAR(two_steps(PACELINE_ADAGRAD, FIELDS(eps)), 0.75 - 1 / (1 + sqrt(5)));
  NEAR(two_steps(PACELINE_ADAGRAD, FIELDS(decay)), 0.5 - 1.25 / sqrt(10.25));
}

static void pushes(void) {
  PacelineStoreBuilder *builder = zeros();
  PacelineSnapshot *snapshot;
  PacelinePush *push;
  const uint16_t bf16[] = {0x4000, 0}, f16[] = {0x4400, 0};  // 2 and 4
  const float *values;
  const size_t *shape;
  uint64_t version;
  size_t size;
  int32_t done;
  char name[2];
  OK(paceline_store_builder_freeze(builder, "b"));
  PacelineStore *store = build(builder);
  OK(paceline_store_snapshot(store, &snapshot));
  OK(paceline_push_new(store, &push));

  for (int again = 0; again < 2; again++) {
    OK(paceline_push_gradient(push, "w", PACELINE_BF16, bf16, 2));
    OK(paceline_push_assign(push, "b", PACELINE_F16, f16, 2));
    OK(paceline_push_scale(push, 0.25));
    OK(paceline_push_key(push, 7, 9));
    OK(paceline_push_commit(push, &version, NULL));
    CHECK(version == (again ? 0 : 1) && first(store, "w") == -0.5 && first(store, "b") == 4);
  }
  OK(paceline_push_key(push, 7, 9));
  OK(paceline_push_key(push, 7, 10));
  FAILS(KEYS, "", paceline_push_commit(push, NULL, NULL));
  OK(paceline_push_gradient(push, "b", PACELINE_BF16, bf16, 2));
  FAILS(ARGUMENT, "frozen", paceline_push_commit(push, NULL, NULL));
  for (uint64_t staleness = 0; staleness < 2; staleness++) {
    OK(paceline_push_gradient(push, "w", PACELINE_BF16, bf16, 2));
    OK(paceline_push_computed_on(push, snapshot, staleness));
    CHECK(paceline_push_commit(push, NULL, NULL) == (staleness ? 0 : PACELINE_ERROR_STALE));
  }

  OK(paceline_snapshot_get(snapshot, "w", &values, &size));
  OK(paceline_snapshot_has_key(snapshot, 7, 9, &done));
  CHECK(values[0] == 0 && size == 2 && !done);
  OK(paceline_snapshot_refresh(snapshot, store));
  OK(paceline_snapshot_get(snapshot, "w", &values, NULL));
  OK(paceline_snapshot_has_key(snapshot, 7, 9, &done));
  OK(paceline_snapshot_version(snapshot, &version));
  CHECK(values[0] == -2.5 && done && version == 2);
  OK(paceline_snapshot_shape(snapshot, "w", &shape, &size));
  CHECK(size == 2 && shape[0] == 1 && shape[1] == 2);
  CHECK(paceline_snapshot_name(snapshot, 1, NULL, 0, &size) == PACELINE_OK && size == 2);
  CHECK(paceline_snapshot_name(snapshot, 1, name, 2, NULL) == PACELINE_OK && !strcmp(name, "b"));
  paceline_push_free(push);
  paceline_snapshot_free(snapshot);
  paceline_store_free(store);
}

static void files(void) {
  PacelineStoreBuilder *builder = zeros();
  PacelineSnapshot *snapshot;
  PacelineState *state;
  OK(paceline_store_builder_tensor(builder, "scalar", NULL, 0, (float[]){1}, 1));
  OK(paceline_store_builder_tensor(builder, "empty", (size_t[]){0}, 1, NULL, 0));
  OK(paceline_store_builder_optimizer(builder, PACELINE_ADAMW, 0.1, NONE));
  PacelineStore *store = build(builder), *loaded;
  push_both(store);
  OK(paceline_store_save(store, "run"));
  OK(paceline_store_snapshot(store, &snapshot));
  OK(paceline_snapshot_export(snapshot, "model", PACELINE_BF16));
  paceline_snapshot_free(snapshot);

  OK(paceline_store_builder_load("run", &builder));
  loaded = build(builder);
  CHECK(push_both(loaded) == 2 && push_both(store) == 2 && first(loaded, "w") == first(store, "w"));
  paceline_store_free(loaded);

  OK(paceline_store_builder_load("run", &builder));
  OK(paceline_store_builder_optimizer(builder, PACELINE_SGD, 1, NONE));
  FAILS(ARGUMENT, "reset_optimizer", paceline_store_builder_build(builder, &loaded));
  OK(paceline_store_builder_reset_optimizer(builder));
  paceline_store_free(build(builder));

  OK(paceline_store_builder_load("model", &builder));
  loaded = build(builder);
  CHECK(first(loaded, "w") == -0.10009765625);
  paceline_store_free(loaded);

  FAILS(IO, "missing", paceline_store_builder_load("missing", &builder));
  FAILS(IO, "missing", paceline_store_save(store, "missing/run"));
  FAILS(CHECKPOINT, "", paceline_store_builder_load("program", &builder));
  FAILS(CHECKPOINT, "state", paceline_state_load("run", &state));
  paceline_store_free(store);
}

static void half_precision(void) {
  PacelineState *state, *loaded;
  const uint16_t bf16[] = {0x4040, 0x4080}, f16[] = {0x4200, 0x4400};  // 3 and 4
  float weights[] = {4, 6};
  uint16_t copy[2];
  uint64_t steps;
  double norm;
  OK(paceline_state_new(PACELINE_SGD, 1, NONE, 2, &state));
  CHECK(paceline_state_norm(state, PACELINE_F16, f16, 2, &norm) == PACELINE_OK && norm == 5);
  OK(paceline_state_step_and_copy(state, weights, PACELINE_BF16, bf16, PACELINE_F16, copy, 2, 0,
                                  &norm));
  CHECK(weights[0] == 1 && weights[1] == 2 && copy[0] == 0x3C00 && copy[1] == 0x4000 && norm == 5);

  OK(paceline_state_set_learning_rate(state, 2));
  OK(paceline_state_set_gradient_scale(state, 0.5));
  OK(paceline_state_set_clip(state, PACELINE_CLIP_VALUE, 1.75));
  OK(paceline_state_save(state, "state"));
  OK(paceline_state_load("state", &loaded));
  size_t loaded_len;
  CHECK(paceline_state_len(loaded, &loaded_len) == PACELINE_OK && loaded_len == 2);
  OK(paceline_state_step_and_copy(loaded, weights, PACELINE_F16, f16, PACELINE_BF16, copy, 2,
                                  PACELINE_STEP_UNGUARDED, &norm));
  CHECK(weights[0] == -2 && weights[1] == -1.5 && copy[0] == 0xC000 && isnan(norm));
  CHECK(paceline_state_steps(loaded, &steps) == PACELINE_OK && steps == 2);

  OK(paceline_state_set_clip(state, PACELINE_CLIP_NONE, 0));
  OK(paceline_state_step(state, weights, PACELINE_F32, (float[]){NAN, 0}, 2, PACELINE_STEP_UNGUARDED,
                         NULL));
  CHECK(isnan(weights[0]));
  paceline_state_free(state);
  paceline_state_free(loaded);
}

// What is only copied may lie anywhere, as the tensors of a mapped file do.
static void odd_addresses(void) {
  char *block = malloc(32), *odd = block + 1;
  float values[2] = {1, 2}, weights[2] = {1, 2};
  uint16_t bits[2] = {0x4040, 0x4080};  // 3 and 4 in bf16
  PacelineStoreBuilder *builder = zeros();
  memcpy(odd, values, sizeof values);
  OK(paceline_store_builder_tensor(builder, "odd", (size_t[]){2}, 1, (void *)odd, 2));
  PacelineStore *store = build(builder);
  CHECK(first(store, "odd") == 1);

  PacelinePush *push;
  OK(paceline_push_new(store, &push));
  memcpy(odd + 8, bits, sizeof bits);
  OK(paceline_push_assign(push, "w", PACELINE_F32, odd, 2));
  OK(paceline_push_assign(push, "b", PACELINE_BF16, odd + 8, 2));
  OK(paceline_push_commit(push, NULL, NULL));
  CHECK(first(store, "w") == 1 && first(store, "b") == 3);
  FAILS(ARGUMENT, "a multiple of 4", paceline_push_gradient(push, "w", PACELINE_F32, odd, 2));

  PacelineSnapshot *snapshot;
  OK(paceline_store_snapshot(store, &snapshot));
  OK(paceline_snapshot_copy(snapshot, "b", PACELINE_F32, odd + 16, 2));
  CHECK(!memcmp(odd + 16, (float[]){3, 4}, 8));

  // A refused step leaves its copy as it was, wherever that lies.
  PacelineState *state;
  OK(paceline_state_new(PACELINE_SGD, 1, NONE, 2, &state));
  for (int offset = 0; offset < 2; offset++) {
    memcpy(block + offset, bits, sizeof bits);
    FAILS(NON_FINITE, "", paceline_state_step_and_copy(state, weights, PACELINE_F32,
                                                       (float[]){NAN, 0}, PACELINE_BF16,
                                                       block + offset, 2, 0, NULL));
    CHECK(!memcmp(block + offset, bits, sizeof bits));
  }
  OK(paceline_state_step_and_copy(state, weights, PACELINE_F32, (float[]){-2, -2}, PACELINE_BF16,
                                  odd + 24, 2, 0, NULL));
  CHECK(!memcmp(odd + 24, bits, sizeof bits));

  paceline_state_free(state);
  paceline_snapshot_free(snapshot);
  paceline_push_free(push);
  paceline_store_free(store);
  free(block);
}

int main(void) {
  settings();
  rules();
  pushes();
  files();
  half_precision();
  odd_addresses();
  return 0;
}
