cmake_minimum_required(VERSION 3.18...4.1)
project(${SKBUILD_PROJECT_NAME} VERSION ${SKBUILD_PROJECT_VERSION} LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options(-Wall -Wextra)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# The recorder and its Python module. They need no framework, and no part of CUDA to build.
pybind11_add_module(_core src/cpp/core_module.cc src/cpp/recorder.cc src/cpp/device_clock.cc
                    src/cpp/event_pool.cc src/cpp/cuda_driver.cc)
target_link_libraries(_core PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _core DESTINATION layerclock)

# The XLA handlers alone, which is how benchmarks/gpu.py checks them where there is no TensorFlow.
option(LAYERCLOCK_TENSORFLOW "Build the TensorFlow op" ON)
set(LAYERCLOCK_XLA_HEADERS "" CACHE PATH "Build the handlers alone, against the xla/ffi in here")
if(LAYERCLOCK_XLA_HEADERS)
  add_library(xla_handler MODULE src/cpp/xla_handler.cc)
  target_include_directories(xla_handler SYSTEM PRIVATE "${LAYERCLOCK_XLA_HEADERS}")
  install(TARGETS xla_handler DESTINATION layerclock)
endif()
if(NOT LAYERCLOCK_TENSORFLOW)
  return()
endif()

# The marker op and its XLA handlers, for the TensorFlow in the build environment.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import tensorflow as tf; s = tf.sysconfig; print(tf.__version__, s.CXX11_ABI_FLAG, s.get_lib(), s.get_include(), *(f for f in s.get_compile_flags() if f.startswith('-D')), sep=';', end='')"
  OUTPUT_VARIABLE tf_facts
  ERROR_VARIABLE tf_log
  RESULT_VARIABLE tf_failed)
if(tf_failed)
  message(FATAL_ERROR "The marker op is compiled against TensorFlow, which did not import:\n${tf_log}")
endif()
list(POP_FRONT tf_facts tf_version tf_abi tf_lib tf_include)

add_library(marker_op MODULE src/cpp/marker_op.cc src/cpp/xla_handler.cc)
set_target_properties(marker_op PROPERTIES PREFIX "lib")
# GCC reports a false alarm from inside Abseil.
target_compile_options(marker_op PRIVATE ${tf_facts} $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
target_include_directories(
  marker_op SYSTEM
  PRIVATE "${tf_include}" "${tf_include}/external/highwayhash"
          "${tf_include}/external/farmhash_archive/src"
          "${tf_include}/external/llvm-project/mlir/include")
# No run path is installed: both libraries are already in the process when the op is loaded.
target_link_libraries(marker_op PRIVATE "${tf_lib}/libtensorflow_framework.so.2"
                                        "${tf_lib}/libtensorflow_cc.so.2")

# Read before the op is loaded, since loading it into another TensorFlow can crash.
file(WRITE "${CMAKE_BINARY_DIR}/marker_op.json"
     "{\"tensorflow\": \"${tf_version}\", \"cxx11_abi\": ${tf_abi}}\n")
install(TARGETS marker_op DESTINATION layerclock)
install(FILES "${CMAKE_BINARY_DIR}/marker_op.json" DESTINATION layerclock)
