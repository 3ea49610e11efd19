// Clusters and fleets.

#include <time.h>

#include "check.h"

static double node_metric(const PacelineNode *node, PacelineKey key) {
  double value;
  OK(paceline_node_metric(node, key, &value));
  return value;
}

static double cluster_metric(const PacelineCluster *cluster, PacelineKey key) {
  double value;
  OK(paceline_cluster_metric(cluster, key, &value));
  return value;
}

static double device_metric(const PacelineDevice *device, PacelineKey key) {
  double value;
  OK(paceline_device_metric(device, key, &value));
  return value;
}

static PacelineNodeStatus health(const PacelineNode *node) {
  PacelineNodeStatus health;
  OK(paceline_node_status(node, &health));
  return health;
}

static void metrics(void) {
  PacelineCluster *cluster;
  PacelineNode *node, *found;
  size_t changes;
  char report[512];
  OK(paceline_cluster_new(FIELDS({PACELINE_HEARTBEAT_TIMEOUT_SECONDS, 1e6},
                                 {PACELINE_SMOOTHING, 0.5}, {PACELINE_MAX_LATENCY_SECONDS, 1.4},
                                 {PACELINE_MIN_DELIVERY, 0.6}, {PACELINE_HYSTERESIS, 0}),
                          &cluster));
  OK(paceline_cluster_register(
      cluster, "east", FIELDS({PACELINE_GPU_MEMORY_BYTES, 24e9}, {PACELINE_SYSTEM_MEMORY_BYTES, 7}),
      &node));
  CHECK(isnan(node_metric(node, PACELINE_LATENCY_SECONDS)));
  OK(paceline_node_heartbeat(node, FIELDS({PACELINE_LATENCY_SECONDS, 1}, {PACELINE_DELIVERY, 1})));
  OK(paceline_node_record(node, FIELDS({PACELINE_THROUGHPUT, 9}, {PACELINE_GPU_USED_BYTES, 4e9})));
  OK(paceline_node_record(node, FIELDS({PACELINE_LATENCY_SECONDS, 2})));
  NEAR(node_metric(node, PACELINE_LATENCY_SECONDS), 1.5);
  CHECK(node_metric(node, PACELINE_DELIVERY) == 1 && node_metric(node, PACELINE_THROUGHPUT) == 9);
  CHECK(node_metric(node, PACELINE_GPU_USED_BYTES) == 4e9);
  const PacelineKey keys[] = {PACELINE_GPU_MEMORY_BYTES, PACELINE_GPU_AVAILABLE_BYTES,
                              PACELINE_SYSTEM_MEMORY_BYTES};
  const double bytes[] = {24e9, 20e9, 7};
  for (int i = 0; i < 3; i++) {
    CHECK(node_metric(node, keys[i]) == bytes[i] && cluster_metric(cluster, keys[i]) == bytes[i]);
  }

  OK(paceline_cluster_sweep(cluster, &changes));
  CHECK(changes == 1 && cluster_metric(cluster, PACELINE_DEGRADED_NODES) == 1);
  // 1.25 is inside the limit, but not by the default hysteresis.
  OK(paceline_node_record(node, FIELDS({PACELINE_LATENCY_SECONDS, 1})));
  CHECK(paceline_cluster_sweep(cluster, NULL) == PACELINE_OK && health(node) == PACELINE_NODE_ACTIVE);
  OK(paceline_node_record(node, FIELDS({PACELINE_DELIVERY, 0})));
  CHECK(paceline_cluster_sweep(cluster, NULL) == PACELINE_OK && health(node) == PACELINE_NODE_DEGRADED);
  OK(paceline_cluster_report(cluster, report, sizeof report, NULL));
  CHECK(strstr(report, "east") != NULL);

  OK(paceline_cluster_find(cluster, "east", &found));
  OK(paceline_cluster_remove(cluster, "east"));
  FAILS(NOT_FOUND, "east", paceline_cluster_remove(cluster, "east"));
  FAILS(REMOVED, "east", paceline_node_heartbeat(found, NONE));
  paceline_node_free(found);
  FAILS(REMOVED, "east", paceline_node_heartbeat(node, NONE));
  FAILS(NOT_FOUND, "east", paceline_cluster_find(cluster, "east", &found));
  paceline_node_free(node);
  paceline_cluster_free(cluster);
  FAILS(ARGUMENT, "phi", paceline_cluster_new(FIELDS({PACELINE_PHI_THRESHOLD, 0}), &cluster));
}

static void silence(void) {
  PacelineCluster *cluster;
  PacelineSweeper *sweeper;
  PacelineNode *silent, *patient;
  OK(paceline_cluster_new(
      FIELDS({PACELINE_HEARTBEAT_TIMEOUT_SECONDS, 0.02}, {PACELINE_MAX_SILENCE_SECONDS, 0.01},
             {PACELINE_SWEEP_INTERVAL_SECONDS, 0.005}),
      &cluster));
  OK(paceline_cluster_register(cluster, "patient",
                               FIELDS({PACELINE_HEARTBEAT_TIMEOUT_SECONDS, 1e6}), &patient));
  OK(paceline_cluster_register(cluster, "silent", NONE, &silent));
  OK(paceline_cluster_start_sweeper(cluster, &sweeper));
  for (time_t start = time(NULL); health(silent) != PACELINE_NODE_FAILED;) {
    CHECK(time(NULL) < start + 60);
  }
  paceline_sweeper_free(sweeper);
  CHECK(health(patient) == PACELINE_NODE_DEGRADED);
  CHECK(cluster_metric(cluster, PACELINE_FAILED_NODES) == 1);
  CHECK(node_metric(silent, PACELINE_SILENCE_SECONDS) >= 0.02);
  CHECK(paceline_node_record(silent, NONE) == PACELINE_OK && health(silent) == PACELINE_NODE_FAILED);
  CHECK(paceline_node_heartbeat(silent, NONE) == PACELINE_OK && health(silent) == PACELINE_NODE_ACTIVE);
  paceline_node_free(silent);
  paceline_node_free(patient);
  paceline_cluster_free(cluster);
}

// The status of placing a job, which is released at once.
static PacelineStatus place(const PacelineFleet *fleet, const PacelineField *job, size_t count) {
  PacelineReservation *reservation;
  PacelineStatus status = paceline_fleet_place(fleet, job, count, NULL, &reservation);
  paceline_reservation_free(reservation);
  return status;
}

static void reservations(void) {
  PacelineCluster *cluster;
  PacelineNode *node;
  PacelineFleet *fleet;
  PacelineDevice *device;
  PacelineReservation *held, *second;
  double seconds = -1;
  OK(paceline_cluster_new(NONE, &cluster));
  OK(paceline_cluster_register(cluster, "east", NONE, &node));
  OK(paceline_fleet_new(PACELINE_POLICY_LEAST_LOADED,
                        FIELDS({PACELINE_REST_AFTER_FAILURES, 1}, {PACELINE_REST_SECONDS, 1e3}),
                        &fleet));
  OK(paceline_fleet_register(
      fleet, "gpu", node,
      FIELDS({PACELINE_MEMORY_BYTES, 100}, {PACELINE_CORES, 4}, {PACELINE_MAX_JOBS, 2}), &device));

  OK(paceline_fleet_place(fleet, FIELDS({PACELINE_MEMORY_BYTES, 60}, {PACELINE_CORES, 3}), NULL,
                          &held));
  CHECK(device_metric(device, PACELINE_RESERVED_BYTES) == 60);
  CHECK(device_metric(device, PACELINE_RESERVED_CORES) == 3);
  FAILS(NO_ROOM, "", place(fleet, FIELDS({PACELINE_MEMORY_BYTES, 60})));
  FAILS(UNFIT, "101", place(fleet, FIELDS({PACELINE_MEMORY_BYTES, 101})));
  OK(paceline_fleet_place(
      fleet, FIELDS({PACELINE_JOB_KIND, 255}, {PACELINE_JOB_ESTIMATE_SECONDS, 1}), NULL, &second));
  FAILS(NO_ROOM, "", place(fleet, NONE));
  OK(paceline_reservation_start(held));
  OK(paceline_reservation_finish(held, &seconds));
  CHECK(seconds >= 0 && device_metric(device, PACELINE_DEVICE_JOBS) == 1);
  FAILS(ARGUMENT, "already", paceline_reservation_fail(held));
  paceline_reservation_free(held);
  paceline_reservation_free(second);

  CHECK(!paceline_node_fail(node) && place(fleet, NONE) == PACELINE_ERROR_NO_ROOM);
  CHECK(!paceline_node_recover(node) && place(fleet, NONE) == PACELINE_OK);
  CHECK(!paceline_device_set_online(device, 0) && place(fleet, NONE) == PACELINE_ERROR_NO_ROOM);
  CHECK(!paceline_device_set_online(device, 1) && place(fleet, NONE) == PACELINE_OK);
  CHECK(!paceline_device_set_weight(device, 0) && place(fleet, NONE) == PACELINE_ERROR_NO_ROOM);
  CHECK(!paceline_device_set_weight(device, 2) && device_metric(device, PACELINE_DEVICE_WEIGHT) == 2);
  OK(paceline_fleet_place(fleet, NONE, NULL, &held));
  OK(paceline_reservation_fail(held));
  paceline_reservation_free(held);
  FAILS(NO_ROOM, "", place(fleet, NONE));

  const PacelineField readings[] = {{PACELINE_UTILIZATION, 0.5}, {PACELINE_MEMORY_USED_BYTES, 9},
                                    {PACELINE_TEMPERATURE_CELSIUS, 70}, {PACELINE_POWER_WATTS, 300},
                                    {PACELINE_THROUGHPUT, 11}};
  CHECK(isnan(device_metric(device, PACELINE_POWER_WATTS)));
  OK(paceline_device_record(device, readings, 5));
  for (int i = 0; i < 5; i++) {
    CHECK(device_metric(device, readings[i].key) == readings[i].value);
  }
  OK(paceline_fleet_remove(fleet, "gpu"));
  FAILS(NOT_FOUND, "gpu", paceline_fleet_remove(fleet, "gpu"));
  FAILS(REMOVED, "gpu", paceline_device_record(device, NONE));
  paceline_device_free(device);
  paceline_fleet_free(fleet);
  paceline_node_free(node);
  paceline_cluster_free(cluster);
}

// How many of 8 jobs, all held at once, go to the second of two devices, which has these settings.
// They are so long that the time which the test takes does not move a prediction.
static int share(PacelinePolicy policy, const PacelineField *fields, size_t count) {
  PacelineFleet *fleet;
  PacelineDevice *plain, *other;
  PacelineReservation *held[8];
  uint64_t id, chosen;
  int jobs = 0;
  OK(paceline_fleet_new(policy, NONE, &fleet));
  OK(paceline_fleet_register(fleet, "plain", NULL, NONE, &plain));
  OK(paceline_fleet_register(fleet, "other", NULL, fields, count, &other));
  OK(paceline_device_id(other, &id));
  for (int i = 0; i < 8; i++) {
    OK(paceline_fleet_place(fleet, FIELDS({PACELINE_JOB_SIZE, 1e15}), &chosen, &held[i]));
    jobs += chosen == id;
  }
  CHECK(device_metric(other, PACELINE_DEVICE_JOBS) == jobs);
  paceline_device_free(plain);
  paceline_device_free(other);
  paceline_fleet_free(fleet);
  for (int i = 0; i < 8; i++) {
    paceline_reservation_free(held[i]);
  }
  return jobs;
}

static void policies(void) {
  const PacelineField heavy = {PACELINE_DEVICE_WEIGHT, 3}, fast = {PACELINE_OPS_PER_SECOND, 1e14};
  CHECK(share(PACELINE_POLICY_ROUND_ROBIN, FIELDS(heavy)) == 4);
  CHECK(share(PACELINE_POLICY_WEIGHTED_ROUND_ROBIN, FIELDS(heavy)) > 4);
  CHECK(share(PACELINE_POLICY_LEAST_LOADED, FIELDS(heavy)) == 6);
  CHECK(share(PACELINE_POLICY_LEAST_LOADED, FIELDS(fast)) == 4);
  CHECK(share(PACELINE_POLICY_ADAPTIVE, FIELDS(heavy, fast)) == 6);
  CHECK(share(PACELINE_POLICY_FASTEST_LATELY, NONE) == 4);
  CHECK(share(PACELINE_POLICY_WEIGHTED_SCORE, FIELDS(fast)) > 6);
  CHECK(share(PACELINE_POLICY_PREDICTIVE, FIELDS(fast, {PACELINE_MEMORY_BYTES_PER_SECOND, 1e14})) > 6);
}

int main(void) {
  metrics();
  silence();
  reservations();
  policies();
  return 0;
}
