// Trains a logistic regression on synthetic points from four threads that share one store. Each
// thread is a node that sends heartbeats, and asks a fleet which device should run each batch.
//
//   cargo build --release -p paceline-c
//   c++ -std=c++17 -O2 -I integrations/c/include integrations/c/examples/train.cpp
//       target/release/libpaceline_c.a -pthread -ldl -lm -o train

#include <array>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <future>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "paceline.h"

constexpr size_t kFeatures = 16, kBatchSize = 32;
constexpr uint64_t kBatches = 400;
constexpr int kThreads = 4;

void check(PacelineStatus status) {
  if (status != PACELINE_OK) throw std::runtime_error(paceline_last_error());
}

template <class T>
using Handle = std::unique_ptr<T, void (*)(T *)>;

// Calls a function whose last parameter gets a new handle, and owns that.
template <class T, class Make, class... Arguments>
Handle<T> own(void (*free)(T *), Make make, Arguments... arguments) {
  T *handle;
  check(make(arguments..., &handle));
  return {handle, free};
}

struct Point {
  std::array<float, kFeatures> x;
  bool label;
};

// The label says which side of a fixed plane the point is on.
Point draw(std::mt19937 &rng) {
  std::uniform_real_distribution<float> uniform(-1, 1);
  Point point;
  float side = 0.5f;
  for (size_t i = 0; i < kFeatures; i++) {
    point.x[i] = uniform(rng);
    side += i % 2 ? point.x[i] : -point.x[i];
  }
  point.label = side > 0;
  return point;
}

// Pointers into a snapshot.
struct Model {
  const float *weight, *bias;

  explicit Model(const PacelineSnapshot *snapshot) {
    check(paceline_snapshot_get(snapshot, "weight", &weight, nullptr));
    check(paceline_snapshot_get(snapshot, "bias", &bias, nullptr));
  }

  float probability(const Point &point) const {
    float logit = *bias;
    for (size_t i = 0; i < kFeatures; i++) logit += weight[i] * point.x[i];
    return 1 / (1 + std::exp(-logit));
  }
};

Handle<PacelineStore> new_store() {
  auto builder = own(paceline_store_builder_free, paceline_store_builder_new);
  const float zeros[kFeatures] = {};
  const PacelineField adamw[] = {{PACELINE_WEIGHT_DECAY, 1e-3}};
  check(paceline_store_builder_tensor(builder.get(), "weight", &kFeatures, 1, zeros, kFeatures));
  check(paceline_store_builder_tensor(builder.get(), "bias", nullptr, 0, zeros, 1));
  check(paceline_store_builder_optimizer(builder.get(), PACELINE_ADAMW, 0.05, adamw, 1));
  check(paceline_store_builder_cosine(builder.get(), kBatches, 0.1, 10));
  check(paceline_store_builder_clip(builder.get(), PACELINE_CLIP_GLOBAL_NORM, 1.0));
  return own(paceline_store_free, paceline_store_builder_build, builder.get());
}

void work(int rank, const PacelineStore *store, const PacelineCluster *cluster,
          const PacelineFleet *fleet, std::atomic<uint64_t> &next) {
  const std::string name = "worker-" + std::to_string(rank);
  auto node = own(paceline_node_free, paceline_cluster_register, cluster, name.c_str(), nullptr, 0);
  auto device = own(paceline_device_free, paceline_fleet_register, fleet, name.c_str(), node.get(),
                    nullptr, 0);
  auto snapshot = own(paceline_snapshot_free, paceline_store_snapshot, store);
  auto push = own(paceline_push_free, paceline_push_new, store);

  for (uint64_t batch; (batch = next++) < kBatches;) {
    // With real devices, the id says where to run the batch.
    const PacelineField job[] = {{PACELINE_JOB_SIZE, kBatchSize}};
    uint64_t device_id;
    auto place = own(paceline_reservation_free, paceline_fleet_place, fleet, job, 1, &device_id);

    check(paceline_snapshot_refresh(snapshot.get(), store));
    const Model model(snapshot.get());
    std::mt19937 rng(batch);
    float weight_gradient[kFeatures] = {}, bias_gradient = 0;
    for (size_t sample = 0; sample < kBatchSize; sample++) {
      const Point point = draw(rng);
      const float error = (model.probability(point) - point.label) / kBatchSize;
      for (size_t i = 0; i < kFeatures; i++) weight_gradient[i] += error * point.x[i];
      bias_gradient += error;
    }
    double seconds;
    check(paceline_reservation_finish(place.get(), &seconds));

    // The key makes the batch count once, however often it is pushed.
    check(paceline_push_gradient(push.get(), "weight", PACELINE_F32, weight_gradient, kFeatures));
    check(paceline_push_gradient(push.get(), "bias", PACELINE_F32, &bias_gradient, 1));
    check(paceline_push_key(push.get(), 0, batch));
    check(paceline_push_commit(push.get(), nullptr, nullptr));

    const PacelineField sample[] = {{PACELINE_LATENCY_SECONDS, seconds}};
    check(paceline_node_heartbeat(node.get(), sample, 1));
  }
}

int main(int count, char **arguments) try {
  auto store = new_store();
  auto cluster = own(paceline_cluster_free, paceline_cluster_new, nullptr, 0);
  auto fleet = own(paceline_fleet_free, paceline_fleet_new, PACELINE_POLICY_LEAST_LOADED, nullptr, 0);

  std::atomic<uint64_t> next{0};
  std::vector<std::future<void>> threads;
  for (int rank = 0; rank < kThreads; rank++) {
    threads.push_back(std::async(std::launch::async, work, rank, store.get(), cluster.get(),
                                 fleet.get(), std::ref(next)));
  }
  for (auto &thread : threads) thread.get();

  // What is tested is the checkpoint, as another program would load it.
  const char *path = count > 1 ? arguments[1] : "train.safetensors";
  check(paceline_store_save(store.get(), path));
  auto saved = own(paceline_store_builder_free, paceline_store_builder_load, path);
  auto loaded = own(paceline_store_free, paceline_store_builder_build, saved.get());
  auto snapshot = own(paceline_snapshot_free, paceline_store_snapshot, loaded.get());
  const Model model(snapshot.get());
  std::mt19937 rng(kBatches);
  int correct = 0;
  for (int sample = 0; sample < 1000; sample++) {
    const Point point = draw(rng);
    correct += (model.probability(point) > 0.5f) == point.label;
  }

  uint64_t version;
  char report[2048];
  check(paceline_snapshot_version(snapshot.get(), &version));
  check(paceline_cluster_report(cluster.get(), report, sizeof report, nullptr));
  std::printf("%s\nversion %s, accuracy %.1f%%, saved in %s\n", report,
              std::to_string(version).c_str(), correct / 10.0, path);
  return 0;
} catch (const std::exception &error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
