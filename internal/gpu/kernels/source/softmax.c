#include "rows.h"

// See kernel/softmax.go. The exponentials are added in one chain in float64, by one thread, while other groups keep the GPU busy.
DEVICE double sum_exponentials(const GLOBAL T *row, Index width, T largest, LOCAL T *part, LOCAL double *total) {
  double sum = 0;
  ROUNDS(start, width, 4 * THREADS) {
    const Index count = lesser(4 * THREADS, width - start);
    TOGETHER(i, count) part[i] = OP(Exp)(row[start + i] - largest);
    SYNC();
    for (Index i = 0; THREAD == 0 && i < count; i++) sum += part[i];
    SYNC();
  }
  if (THREAD == 0) *total = sum;
  SYNC();
  return *total;
}

KERNEL softmax(T *out, const T *x, Index width, bool logarithm) {
  SHARED T part[4 * THREADS];
  SHARED double total[1];
  x += GROUP * width;
  out += GROUP * width;
  const T largest = largest_in(x, width, part);
  const double sum = sum_exponentials(x, width, largest, part, total);
  const T log_sum = logarithm ? (T)log64(sum) : 0;
  TOGETHER(i, width) out[i] = logarithm ? x[i] - largest - log_sum : OP(Exp)(x[i] - largest) / (T)sum;
}

// cross_entropy gives each row's loss or, with the gradient of that in outer, the gradient of its logits.
KERNEL cross_entropy(T *out, const T *x, const char *labels, int dtype, Index width, const T *outer, bool gives_gradient) {
  SHARED T part[4 * THREADS];
  SHARED double total[1];
  x += GROUP * width;
  const T largest = largest_in(x, width, part);
  const double sum = sum_exponentials(x, width, largest, part, total);
  const Index label = load_index(labels, dtype, GROUP, width), certain = certain_class(x, width, largest);
  if (!gives_gradient) {
    if (THREAD == 0) out[GROUP] = certain < 0 ? (T)log64(sum) - (x[label] - largest) : certain == label ? 0 : largest;
    return;
  }
  TOGETHER(i, width) {
    const T probability = certain < 0 ? OP(Exp)(x[i] - largest) / (T)sum : (T)(i == certain);
    out[GROUP * width + i] = (i == label ? probability - 1 : probability) * outer[GROUP];
  }
}

// band_losses is bandLosses of kernel/linear_loss.go. If asked, it replaces the logits with their gradients.
KERNEL band_losses(T *losses, T *logits, T *spare, const char *labels, int dtype, Index width, const T *outer,
                   bool gives_gradient) {
  SHARED T each[THREADS];
  DECLARE_TERMS(terms, spare + GROUP * width);
  logits += GROUP * width;
  const T largest = largest_in(logits, width, each);
  const Index label = load_index(labels, dtype, GROUP, width), certain = certain_class(logits, width, largest);
  const T behind = largest - logits[label];
#define EXPONENTIAL (certain < 0 ? OP(expBelow)(logit, largest) : (T)(i == certain))
  STREAM(i, width, logit, logits[i], terms[i] = EXPONENTIAL)
  const T total = sum_terms(terms, width);
  if (THREAD == 0) losses[GROUP] = certain < 0 ? (T)log64(total) + behind : certain == label ? 0 : largest;
  if (!gives_gradient) return;
  const T of_loss = outer[GROUP], share = of_loss / total;
  STREAM(i, width, logit, logits[i], logits[i] = i == label ? (EXPONENTIAL / total - 1) * of_loss : EXPONENTIAL * share)
}
