// Every pointer of every function is null once. Then lengths, numbers and values are wrong.

#include "check.h"

#define NULLS(name, call) FAILS(NULL, name " is null", call)
#define F32 PACELINE_F32

static PacelineStoreBuilder *builder;
static PacelineStore *store;
static PacelineSnapshot *snapshot;
static PacelinePush *push;
static PacelineState *state;
static PacelineCluster *cluster;
static PacelineNode *node;
static PacelineFleet *fleet;
static PacelineDevice *device;

static float weights[4], gradient[4] = {1, 1, 1, 1}, copy[4];
static const char *names[] = {"w", "b"};
static const void *gradients[] = {gradient, gradient};
static size_t lens[] = {2, 2}, size;
static uint64_t number;
static int32_t code;
static double value;
static char buffer[64];

static void null_in_stores(void) {
  PacelineStoreBuilder *other_builder = builder;
  PacelineStore *other_store = store;
  PacelineSnapshot *other_snapshot;
  PacelinePush *other_push;
  const char *no_name[] = {"w", NULL};
  const void *no_gradient[] = {gradient, NULL};
  const float *values;
  const size_t *shape;

  NULLS("builder", paceline_store_builder_new(NULL));
  NULLS("path", paceline_store_builder_load(NULL, &other_builder));
  NULLS("builder", paceline_store_builder_load("x", NULL));
  NULLS("builder", paceline_store_builder_tensor(NULL, "x", lens, 1, weights, 2));
  NULLS("name", paceline_store_builder_tensor(builder, NULL, lens, 1, weights, 2));
  NULLS("shape", paceline_store_builder_tensor(builder, "x", NULL, 1, weights, 2));
  NULLS("values", paceline_store_builder_tensor(builder, "x", lens, 1, NULL, 2));
  NULLS("builder", paceline_store_builder_optimizer(NULL, PACELINE_SGD, 1, NONE));
  NULLS("fields", paceline_store_builder_optimizer(builder, PACELINE_SGD, 1, NULL, 1));
  NULLS("builder", paceline_store_builder_group(NULL, names, 1, PACELINE_SGD, 1, NONE));
  NULLS("names", paceline_store_builder_group(builder, NULL, 1, PACELINE_SGD, 1, NONE));
  NULLS("a name", paceline_store_builder_group(builder, no_name, 2, PACELINE_SGD, 1, NONE));
  NULLS("fields", paceline_store_builder_group(builder, names, 1, PACELINE_SGD, 1, NULL, 1));
  NULLS("builder", paceline_store_builder_freeze(NULL, "w"));
  NULLS("name", paceline_store_builder_freeze(builder, NULL));
  NULLS("builder", paceline_store_builder_clip(NULL, PACELINE_CLIP_NONE, 0));
  NULLS("builder", paceline_store_builder_cosine(NULL, 1, 0, 0));
  NULLS("builder", paceline_store_builder_reset_optimizer(NULL));
  NULLS("builder", paceline_store_builder_build(NULL, &other_store));
  NULLS("store", paceline_store_builder_build(builder, NULL));
  CHECK(other_builder == NULL && other_store == NULL);

  NULLS("store", paceline_store_version(NULL, &number));
  NULLS("version", paceline_store_version(store, NULL));
  NULLS("store", paceline_store_snapshot(NULL, &other_snapshot));
  NULLS("snapshot", paceline_store_snapshot(store, NULL));
  NULLS("store", paceline_store_push(NULL, names, F32, gradients, lens, 2, NULL, NULL));
  NULLS("names", paceline_store_push(store, NULL, F32, gradients, lens, 2, NULL, NULL));
  NULLS("a name", paceline_store_push(store, no_name, F32, gradients, lens, 2, NULL, NULL));
  NULLS("gradients", paceline_store_push(store, names, F32, NULL, lens, 2, NULL, NULL));
  NULLS("a gradient", paceline_store_push(store, names, F32, no_gradient, lens, 2, NULL, NULL));
  NULLS("lens", paceline_store_push(store, names, F32, gradients, NULL, 2, NULL, NULL));
  NULLS("store", paceline_store_set_learning_rate(NULL, 1));
  NULLS("store", paceline_store_save(NULL, "x"));
  NULLS("path", paceline_store_save(store, NULL));

  NULLS("snapshot", paceline_snapshot_refresh(NULL, store));
  NULLS("store", paceline_snapshot_refresh(snapshot, NULL));
  NULLS("snapshot", paceline_snapshot_version(NULL, &number));
  NULLS("version", paceline_snapshot_version(snapshot, NULL));
  NULLS("snapshot", paceline_snapshot_get(NULL, "w", &values, &size));
  NULLS("name", paceline_snapshot_get(snapshot, NULL, &values, &size));
  NULLS("values", paceline_snapshot_get(snapshot, "w", NULL, &size));
  NULLS("snapshot", paceline_snapshot_shape(NULL, "w", &shape, &size));
  NULLS("name", paceline_snapshot_shape(snapshot, NULL, &shape, &size));
  NULLS("shape", paceline_snapshot_shape(snapshot, "w", NULL, &size));
  NULLS("dimensions", paceline_snapshot_shape(snapshot, "w", &shape, NULL));
  NULLS("snapshot", paceline_snapshot_copy(NULL, "w", F32, copy, 2));
  NULLS("name", paceline_snapshot_copy(snapshot, NULL, F32, copy, 2));
  NULLS("copy", paceline_snapshot_copy(snapshot, "w", F32, NULL, 2));
  NULLS("snapshot", paceline_snapshot_tensors(NULL, &size));
  NULLS("tensors", paceline_snapshot_tensors(snapshot, NULL));
  NULLS("snapshot", paceline_snapshot_name(NULL, 0, buffer, 64, &size));
  NULLS("buffer", paceline_snapshot_name(snapshot, 0, NULL, 64, &size));
  NULLS("size", paceline_snapshot_name(snapshot, 0, NULL, 0, NULL));
  NULLS("snapshot", paceline_snapshot_has_key(NULL, 0, 0, &code));
  NULLS("done", paceline_snapshot_has_key(snapshot, 0, 0, NULL));
  NULLS("snapshot", paceline_snapshot_export(NULL, "x", F32));
  NULLS("path", paceline_snapshot_export(snapshot, NULL, F32));

  NULLS("store", paceline_push_new(NULL, &other_push));
  NULLS("push", paceline_push_new(store, NULL));
  NULLS("push", paceline_push_gradient(NULL, "w", F32, gradient, 2));
  NULLS("push", paceline_push_assign(NULL, "w", F32, gradient, 2));
  NULLS("push", paceline_push_key(NULL, 0, 0));
  NULLS("push", paceline_push_scale(NULL, 1));
  NULLS("push", paceline_push_computed_on(NULL, snapshot, 0));
  NULLS("push", paceline_push_commit(NULL, NULL, NULL));
  OK(paceline_push_gradient(push, "b", F32, gradient, 2));
  NULLS("name", paceline_push_gradient(push, NULL, F32, gradient, 2));
  NULLS("values", paceline_push_gradient(push, "w", F32, NULL, 2));
  NULLS("name", paceline_push_assign(push, NULL, F32, gradient, 2));
  NULLS("values", paceline_push_assign(push, "w", F32, NULL, 2));
  NULLS("snapshot", paceline_push_computed_on(push, NULL, 0));
  // A caller that missed those errors must not get "b" applied alone.
  NULLS("name", paceline_push_commit(push, NULL, NULL));
}

static void null_in_states(void) {
  PacelineState *other;
  NULLS("fields", paceline_state_new(PACELINE_ADAM, 1, NULL, 1, 2, &other));
  NULLS("state", paceline_state_new(PACELINE_ADAM, 1, NONE, 2, NULL));
  NULLS("state", paceline_state_step(NULL, weights, F32, gradient, 2, 0, NULL));
  NULLS("weights", paceline_state_step(state, NULL, F32, gradient, 2, 0, NULL));
  NULLS("gradient", paceline_state_step(state, weights, F32, NULL, 2, 0, NULL));
  NULLS("state", paceline_state_step_and_copy(NULL, weights, F32, gradient, F32, copy, 2, 0, 0));
  NULLS("weights", paceline_state_step_and_copy(state, NULL, F32, gradient, F32, copy, 2, 0, 0));
  NULLS("gradient", paceline_state_step_and_copy(state, weights, F32, NULL, F32, copy, 2, 0, 0));
  NULLS("copy", paceline_state_step_and_copy(state, weights, F32, gradient, F32, NULL, 2, 0, 0));
  NULLS("state", paceline_state_norm(NULL, F32, gradient, 2, &value));
  NULLS("gradient", paceline_state_norm(state, F32, NULL, 2, &value));
  NULLS("norm", paceline_state_norm(state, F32, gradient, 2, NULL));
  NULLS("state", paceline_state_len(NULL, &size));
  NULLS("len", paceline_state_len(state, NULL));
  NULLS("state", paceline_state_steps(NULL, &number));
  NULLS("steps", paceline_state_steps(state, NULL));
  NULLS("state", paceline_state_set_learning_rate(NULL, 1));
  NULLS("state", paceline_state_set_gradient_scale(NULL, 1));
  NULLS("state", paceline_state_set_clip(NULL, PACELINE_CLIP_NONE, 0));
  NULLS("state", paceline_state_save(NULL, "x"));
  NULLS("path", paceline_state_save(state, NULL));
  NULLS("path", paceline_state_load(NULL, &other));
  NULLS("state", paceline_state_load("x", NULL));
}

static void null_in_clusters_and_fleets(void) {
  PacelineCluster *other_cluster;
  PacelineNode *other_node;
  PacelineSweeper *sweeper;
  PacelineFleet *other_fleet;
  PacelineDevice *other_device;
  PacelineReservation *reservation;

  NULLS("fields", paceline_cluster_new(NULL, 1, &other_cluster));
  NULLS("cluster", paceline_cluster_new(NONE, NULL));
  NULLS("cluster", paceline_cluster_register(NULL, "x", NONE, &other_node));
  NULLS("name", paceline_cluster_register(cluster, NULL, NONE, &other_node));
  NULLS("fields", paceline_cluster_register(cluster, "x", NULL, 1, &other_node));
  NULLS("node", paceline_cluster_register(cluster, "x", NONE, NULL));
  NULLS("cluster", paceline_cluster_remove(NULL, "n"));
  NULLS("name", paceline_cluster_remove(cluster, NULL));
  NULLS("cluster", paceline_cluster_find(NULL, "n", &other_node));
  NULLS("name", paceline_cluster_find(cluster, NULL, &other_node));
  NULLS("node", paceline_cluster_find(cluster, "n", NULL));
  NULLS("cluster", paceline_cluster_sweep(NULL, &size));
  NULLS("cluster", paceline_cluster_start_sweeper(NULL, &sweeper));
  NULLS("sweeper", paceline_cluster_start_sweeper(cluster, NULL));
  NULLS("cluster", paceline_cluster_metric(NULL, PACELINE_ACTIVE_NODES, &value));
  NULLS("value", paceline_cluster_metric(cluster, PACELINE_ACTIVE_NODES, NULL));
  NULLS("cluster", paceline_cluster_report(NULL, buffer, 64, &size));
  NULLS("buffer", paceline_cluster_report(cluster, NULL, 64, &size));
  NULLS("node", paceline_node_heartbeat(NULL, NONE));
  NULLS("fields", paceline_node_heartbeat(node, NULL, 1));
  NULLS("node", paceline_node_record(NULL, NONE));
  NULLS("fields", paceline_node_record(node, NULL, 1));
  NULLS("node", paceline_node_status(NULL, &code));
  NULLS("status", paceline_node_status(node, NULL));
  NULLS("node", paceline_node_metric(NULL, PACELINE_DELIVERY, &value));
  NULLS("value", paceline_node_metric(node, PACELINE_DELIVERY, NULL));
  NULLS("node", paceline_node_fail(NULL));
  NULLS("node", paceline_node_recover(NULL));

  NULLS("fields", paceline_fleet_new(PACELINE_POLICY_ADAPTIVE, NULL, 1, &other_fleet));
  NULLS("fleet", paceline_fleet_new(PACELINE_POLICY_ADAPTIVE, NONE, NULL));
  NULLS("fleet", paceline_fleet_register(NULL, "x", NULL, NONE, &other_device));
  NULLS("name", paceline_fleet_register(fleet, NULL, NULL, NONE, &other_device));
  NULLS("fields", paceline_fleet_register(fleet, "x", NULL, NULL, 1, &other_device));
  NULLS("device", paceline_fleet_register(fleet, "x", NULL, NONE, NULL));
  NULLS("fleet", paceline_fleet_remove(NULL, "d"));
  NULLS("name", paceline_fleet_remove(fleet, NULL));
  NULLS("fleet", paceline_fleet_place(NULL, NONE, NULL, &reservation));
  NULLS("fields", paceline_fleet_place(fleet, NULL, 1, NULL, &reservation));
  NULLS("reservation", paceline_fleet_place(fleet, NONE, NULL, NULL));
  NULLS("device", paceline_device_id(NULL, &number));
  NULLS("id", paceline_device_id(device, NULL));
  NULLS("device", paceline_device_record(NULL, NONE));
  NULLS("fields", paceline_device_record(device, NULL, 1));
  NULLS("device", paceline_device_metric(NULL, PACELINE_DEVICE_JOBS, &value));
  NULLS("value", paceline_device_metric(device, PACELINE_DEVICE_JOBS, NULL));
  NULLS("device", paceline_device_set_weight(NULL, 1));
  NULLS("device", paceline_device_set_online(NULL, 1));
  NULLS("reservation", paceline_reservation_start(NULL));
  NULLS("reservation", paceline_reservation_finish(NULL, NULL));
  NULLS("reservation", paceline_reservation_fail(NULL));
  paceline_sweeper_free(NULL);
  paceline_reservation_free(NULL);
}

static void null_in_publishing(void) {
  PacelinePublisher *publisher;
  PacelinePublication *publication;
  PacelineFollower *follower;
  const size_t *shapes[] = {lens};
  const void *found;
  NULLS("name", paceline_publisher_new(NULL, F32, 1, names, shapes, lens, 1, &publisher));
  NULLS("names", paceline_publisher_new("p", F32, 1, NULL, shapes, lens, 1, &publisher));
  NULLS("shapes", paceline_publisher_new("p", F32, 1, names, NULL, lens, 1, &publisher));
  NULLS("dimensions", paceline_publisher_new("p", F32, 1, names, shapes, NULL, 1, &publisher));
  NULLS("publisher", paceline_publisher_new("p", F32, 1, names, shapes, lens, 1, NULL));
  NULLS("publisher", paceline_publisher_publish(NULL, names, F32, gradients, lens, 1, NULL));
  NULLS("store", paceline_publication_new(NULL, "p", F32, 1, &publication));
  NULLS("name", paceline_publication_new(store, NULL, F32, 1, &publication));
  NULLS("publication", paceline_publication_new(store, "p", F32, 1, NULL));
  NULLS("publication", paceline_publication_flush(NULL));
  NULLS("name", paceline_follower_new(NULL, 0, &follower));
  NULLS("follower", paceline_follower_new("p", 0, NULL));
  NULLS("follower", paceline_follower_refresh(NULL, NULL));
  NULLS("follower", paceline_follower_wait_newer(NULL, 0, NULL));
  NULLS("follower", paceline_follower_is_publisher_alive(NULL, &code));
  NULLS("alive", paceline_follower_is_publisher_alive(NULL, NULL));
  NULLS("follower", paceline_follower_get(NULL, "w", &code, &found, NULL));
  NULLS("precision", paceline_follower_get(NULL, "w", NULL, &found, NULL));
  NULLS("values", paceline_follower_get(NULL, "w", &code, NULL, NULL));
  NULLS("follower", paceline_follower_push(NULL, names, F32, gradients, lens, 1, NONE, 0, NULL));
  paceline_publisher_free(NULL);
  paceline_publication_free(NULL);
  paceline_follower_free(NULL);
}

static void wrong_arrays(void) {
  const size_t wrong[] = {0, 1, 3, SIZE_MAX / 4, SIZE_MAX};
  const float *values;
  PacelineState *huge;
  for (int i = 0; i < 5; i++) {
    size_t len = wrong[i], both[] = {2, len};
    FAILS(LENGTH, "", paceline_store_builder_tensor(builder, "x", lens, 1, weights, len));
    FAILS(LENGTH, "", paceline_store_push(store, names, F32, gradients, both, 2, NULL, NULL));
    FAILS(LENGTH, "", paceline_snapshot_copy(snapshot, "w", F32, copy, len));
    FAILS(LENGTH, "", paceline_state_step(state, weights, F32, gradient, len, 0, NULL));
    FAILS(LENGTH, "", paceline_state_step(state, weights, F32, gradient, len, 1, NULL));
    FAILS(LENGTH, "",
          paceline_state_step_and_copy(state, weights, F32, gradient, F32, copy, len, 0, NULL));
    FAILS(LENGTH, "", paceline_state_norm(state, F32, gradient, len, &value));
    paceline_push_gradient(push, "w", F32, gradient, len);
    FAILS(LENGTH, "", paceline_push_commit(push, NULL, NULL));
    paceline_push_assign(push, "w", F32, gradient, len);
    FAILS(LENGTH, "", paceline_push_commit(push, NULL, NULL));
  }
  // Arrays side by side, which overlap only at the wrong length.
  float row[8] = {0};
  FAILS(LENGTH, "expected 2", paceline_state_step(state, row, F32, row + 2, 3, 0, NULL));
  FAILS(LENGTH, "expected 2",
        paceline_state_step_and_copy(state, row, F32, row + 2, F32, row + 4, 3, 0, NULL));
  // The product of this shape wraps to 2.
  FAILS(LENGTH, "shape",
        paceline_store_builder_tensor(builder, "x", (size_t[]){SIZE_MAX / 2 + 2, 2}, 2, weights, 2));
  FAILS(LENGTH, "fields", paceline_node_heartbeat(node, &(PacelineField){0, 0}, SIZE_MAX));
  FAILS(OUT_OF_MEMORY, "", paceline_state_new(PACELINE_ADAM, 1, NONE, SIZE_MAX, &huge));
  FAILS(LENGTH, "needs 2", paceline_snapshot_name(snapshot, 0, buffer, 1, &size));
  CHECK(size == 2 && buffer[0] == 0);
  FAILS(ARGUMENT, "index", paceline_snapshot_name(snapshot, 2, buffer, 64, NULL));

  FAILS(ARGUMENT, "multiple of 4", paceline_state_norm(state, F32, (char *)copy + 2, 2, &value));
  FAILS(ARGUMENT, "overlap", paceline_state_step(state, weights, F32, weights + 1, 2, 0, NULL));
  FAILS(ARGUMENT, "overlap",
        paceline_state_step_and_copy(state, weights, F32, gradient, F32, weights, 2, 0, NULL));
  FAILS(ARGUMENT, "overlap",
        paceline_state_step_and_copy(state, weights, F32, gradient, F32, gradient, 2, 0, NULL));
  OK(paceline_snapshot_get(snapshot, "w", &values, NULL));
  FAILS(ARGUMENT, "overlap", paceline_snapshot_copy(snapshot, "w", F32, (float *)values, 2));
  FAILS(ARGUMENT, "UTF-8", paceline_snapshot_get(snapshot, "\xff", &values, NULL));
  FAILS(NOT_FOUND, "\xc3\xa9", paceline_snapshot_get(snapshot, "\xc3\xa9", &values, NULL));
}

static void wrong_numbers(void) {
  PacelineFleet *other_fleet;
  PacelineReservation *reservation;
  const int32_t unknown[] = {0, -1, INT32_MAX, PACELINE_NODE_ACTIVE};
  for (int i = 0; i < 4; i++) {
    int32_t bad = unknown[i];
    FAILS(ARGUMENT, "rule", paceline_store_builder_optimizer(builder, bad, 1, NONE));
    FAILS(ARGUMENT, "clip", paceline_store_builder_clip(builder, bad, 1));
    FAILS(ARGUMENT, "precision", paceline_store_push(store, names, bad, gradients, lens, 2, 0, 0));
    FAILS(ARGUMENT, "precision", paceline_snapshot_copy(snapshot, "w", bad, copy, 2));
    FAILS(ARGUMENT, "precision", paceline_snapshot_export(snapshot, "x", bad));
    FAILS(ARGUMENT, "policy", paceline_fleet_new(bad, NONE, &other_fleet));
    FAILS(ARGUMENT, "key", paceline_node_heartbeat(node, FIELDS({bad, 1})));
    FAILS(ARGUMENT, "key", paceline_node_metric(node, bad, &value));
    FAILS(ARGUMENT, "key", paceline_cluster_metric(cluster, bad, &value));
    FAILS(ARGUMENT, "key", paceline_device_metric(device, bad, &value));
  }
  FAILS(ARGUMENT, "flags", paceline_state_step(state, weights, F32, gradient, 2, 2, NULL));
  FAILS(ARGUMENT, "SGD",
        paceline_store_builder_optimizer(builder, PACELINE_SGD, 1, FIELDS({PACELINE_BETA1, 0.5})));
  FAILS(ARGUMENT, "0 or 1",
        paceline_store_builder_optimizer(builder, PACELINE_SGD, 1, FIELDS({PACELINE_NESTEROV, 2})));

  const double invalid[] = {-1, NAN, INFINITY, 1e300};
  for (int i = 0; i < 4; i++) {
    double bad = invalid[i];
    FAILS(ARGUMENT, "LATENCY", paceline_node_record(node, FIELDS({PACELINE_LATENCY_SECONDS, bad})));
    FAILS(ARGUMENT, "USED", paceline_node_record(node, FIELDS({PACELINE_GPU_USED_BYTES, bad})));
    FAILS(ARGUMENT, "delivery",
          paceline_node_record(node, FIELDS({PACELINE_THROUGHPUT, 1}, {PACELINE_DELIVERY, bad})));
    FAILS(ARGUMENT, "", paceline_device_record(device, FIELDS({PACELINE_UTILIZATION, bad})));
  }
  FAILS(ARGUMENT, "CORES",
        paceline_fleet_place(fleet, FIELDS({PACELINE_CORES, 0.5}), NULL, &reservation));
  FAILS(ARGUMENT, "KIND",
        paceline_fleet_place(fleet, FIELDS({PACELINE_JOB_KIND, 256}), NULL, &reservation));
  FAILS(ARGUMENT, "rate", paceline_store_set_learning_rate(store, -1));

  gradients[1] = (float[]){1, NAN};
  FAILS(NON_FINITE, "\"b\"", paceline_store_push(store, names, F32, gradients, lens, 2, 0, 0));
  FAILS(NON_FINITE, "", paceline_state_step(state, weights, F32, gradients[1], 2, 0, NULL));
}

int main(void) {
  CHECK(paceline_revision() == PACELINE_REVISION && paceline_last_error()[0] == 0);
  builder = zeros();
  OK(paceline_store_builder_build(builder, &store));
  OK(paceline_store_snapshot(store, &snapshot));
  OK(paceline_push_new(store, &push));
  OK(paceline_state_new(PACELINE_ADAM, 1, NONE, 2, &state));
  OK(paceline_cluster_new(NONE, &cluster));
  OK(paceline_cluster_register(cluster, "n", NONE, &node));
  OK(paceline_fleet_new(PACELINE_POLICY_LEAST_LOADED, NONE, &fleet));
  OK(paceline_fleet_register(fleet, "d", node, NONE, &device));

  null_in_stores();
  null_in_states();
  null_in_clusters_and_fleets();
  null_in_publishing();
  wrong_arrays();
  wrong_numbers();

  // None of that has changed anything.
  CHECK(paceline_store_version(store, &number) == PACELINE_OK && number == 0);
  CHECK(paceline_state_steps(state, &number) == PACELINE_OK && number == 0 && weights[0] == 0);
  CHECK(paceline_cluster_metric(cluster, PACELINE_ACTIVE_NODES, &value) == 0 && value == 1);
  CHECK(paceline_node_metric(node, PACELINE_THROUGHPUT, &value) == PACELINE_OK && isnan(value));
  CHECK(paceline_device_metric(device, PACELINE_DEVICE_JOBS, &value) == PACELINE_OK && value == 0);
  paceline_store_free(store);
  OK(paceline_store_builder_build(builder, &store));
  OK(paceline_snapshot_refresh(snapshot, store));
  CHECK(paceline_snapshot_tensors(snapshot, &size) == PACELINE_OK && size == 2);

  // Owners go first, which their parts must survive.
  paceline_store_builder_free(builder);
  paceline_store_free(store);
  paceline_cluster_free(cluster);
  paceline_fleet_free(fleet);
  OK(paceline_snapshot_copy(snapshot, "w", F32, copy, 2));
  OK(paceline_node_heartbeat(node, NONE));
  OK(paceline_device_record(device, NONE));
  paceline_snapshot_free(snapshot);
  paceline_push_free(push);
  paceline_state_free(state);
  paceline_node_free(node);
  paceline_device_free(device);
  return 0;
}
