// Native code throws; each handler turns what was thrown into the error that XLA raises in Python.
#pragma once

#include <exception>
#include <sstream>
#include <stdexcept>
#include <string>

#include "xla/ffi/api/ffi.h"

namespace jax_gemm {

template <class... Parts>
std::string Concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
void Require(bool condition, const Parts&... cause) {
  if (!condition) throw std::invalid_argument(Concat(cause...));
}

template <class Body>
xla::ffi::Error ReportErrors(Body body) {
  try {
    body();
    return xla::ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return xla::ffi::Error::InvalidArgument(Concat("jax_gemm: ", error.what()));
  } catch (const std::exception& error) {
    return xla::ffi::Error::Internal(Concat("jax_gemm: ", error.what()));
  }
}

}  // namespace jax_gemm
