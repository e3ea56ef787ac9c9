// Saddle and particle with nested dual numbers: the programs of examples/, forward over forward.
// Usage: saddle_particle (saddle | particle) START SECONDS
// Prints the median seconds of a run, then the answer.

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

using std::sqrt;

template <class T> struct Dual {
  T value, slope;
  Dual(double constant = 0) : value(constant), slope(0) {}
  Dual(T value, T slope) : value(value), slope(slope) {}

  friend Dual operator-(Dual a) { return {-a.value, -a.slope}; }
  friend Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.slope + b.slope}; }
  friend Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.slope - b.slope}; }
  friend Dual operator*(double a, Dual b) { return {a * b.value, a * b.slope}; }
  friend Dual operator*(Dual a, Dual b) {
    return {a.value * b.value, a.slope * b.value + a.value * b.slope};
  }
  friend Dual operator/(Dual a, Dual b) {
    T ratio = a.value / b.value;
    return {ratio, (a.slope - ratio * b.slope) / b.value};
  }
  friend Dual sqrt(Dual a) {
    T root = sqrt(a.value);
    return {root, a.slope / (2.0 * root)};
  }
};

double real(double x) { return x; }
template <class T> double real(Dual<T> x) { return real(x.value); }

// A number of an outer level, as a constant of the level `To`.
template <class To, class From> To lift(From x) {
  if constexpr (std::is_same_v<To, From>) return x;
  else return To(lift<decltype(To::value)>(x), 0.0);
}

template <class T, size_t N> using Vector = std::array<T, N>;

template <class To, class From> Vector<To, 2> lift_pair(Vector<From, 2> x) {
  return {lift<To>(x[0]), lift<To>(x[1])};
}

template <class F, class T, size_t N> Vector<T, N> gradient(F f, Vector<T, N> x) {
  Vector<T, N> slopes;
  for (size_t i = 0; i < N; i++) {
    Vector<Dual<T>, N> seeded;
    for (size_t j = 0; j < N; j++) seeded[j] = Dual<T>(x[j], i == j ? 1.0 : 0.0);
    slopes[i] = f(seeded).slope;
  }
  return slopes;
}

template <class F, class T, size_t N> Vector<T, N> descend(F f, Vector<T, N> x) {
  T value = f(x);
  Vector<T, N> slope = gradient(f, x);
  double size = 1e-5;
  for (int count = 0;;) {
    double square = 0;
    for (T g : slope) square += real(g) * real(g);
    if (sqrt(square) <= 1e-5 || size * sqrt(square) <= 1e-5) return x;
    Vector<T, N> trial;
    for (size_t i = 0; i < N; i++) trial[i] = x[i] - size * slope[i];
    T lower = f(trial);
    if (real(lower) < real(value)) {
      x = trial, value = lower, slope = gradient(f, x);
      if (++count == 10) size *= 2, count = 0;
    } else {
      size /= 2, count = 0;
    }
  }
}

template <class T> T payoff(Vector<T, 2> p, Vector<T, 2> q) {
  return p[0] * p[0] + p[1] * p[1] - q[0] * q[0] - q[1] * q[1];
}

std::vector<double> saddle(double start) {
  auto reply = [=]<class T>(Vector<T, 2> p) {
    auto loss = [=]<class U>(Vector<U, 2> q) { return -payoff(lift_pair<U>(p), q); };
    return descend(loss, Vector<T, 2>{start, start});
  };
  auto p = descend([=](auto p) { return payoff(p, reply(p)); }, Vector<double, 2>{start, start});
  auto q = reply(p);
  return {p[0], p[1], q[0], q[1]};
}

template <class T> T potential(Vector<T, 2> x, T w) {
  auto inverse_distance = [&](T a, T b) {
    return T(1.0) / sqrt((x[0] - a) * (x[0] - a) + (x[1] - b) * (x[1] - b));
  };
  return inverse_distance(10.0, T(10.0) - w) + inverse_distance(10.0, 0.0);
}

template <class T> T miss(T w) {
  const double dt = 0.1;
  Vector<T, 2> x{0.0, 8.0}, v{0.75, 0.0};
  while (real(x[1]) + dt * real(v[1]) > 0) {
    auto slope = gradient([&](auto x) { return potential(x, lift<Dual<T>>(w)); }, x);
    x = {x[0] + dt * v[0], x[1] + dt * v[1]};
    v = {v[0] - dt * slope[0], v[1] - dt * slope[1]};
  }
  T abscissa = x[0] - x[1] / v[1] * v[0];
  return abscissa * abscissa;
}

std::vector<double> particle(double start) {
  return {descend([](auto w) { return miss(w[0]); }, Vector<double, 1>{start})[0]};
}

int main(int argc, char **argv) {
  if (argc != 4) return std::fputs("usage: (saddle | particle) START SECONDS\n", stderr), 2;
  auto solve = std::string(argv[1]) == "saddle" ? saddle : particle;
  volatile double start = std::atof(argv[2]);  // read anew for each run, so that none is skipped
  std::vector<double> times, answer;
  for (double total = 0; total < std::atof(argv[3]); total += times.back()) {
    auto begin = std::chrono::steady_clock::now();
    answer = solve(start);
    times.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - begin).count());
  }
  std::sort(times.begin(), times.end());
  std::printf("%.17g", times[times.size() / 2]);
  for (double entry : answer) std::printf(" %.17g", entry);
  std::puts("");
}
