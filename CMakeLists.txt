cmake_minimum_required(VERSION 3.20)
project(maxmargin LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(MAXMARGIN_SETS "" CACHE STRING "Build only these instruction sets; by default, all that apply")
set(MAXMARGIN_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")

if(MAXMARGIN_SANITIZE)
  add_compile_options(-fsanitize=${MAXMARGIN_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${MAXMARGIN_SANITIZE})
  # Below -O2 GCC fuses no multiply-add, and a score would depend on its batch in the last bit.
  set(TUNING -O2 -UNDEBUG -fno-omit-frame-pointer)
  set(SYMBOLS NOSTRIP)
else()
  set(TUNING -O3)
endif()

set(FLAGS_baseline -DMAXMARGIN_VECTOR_BYTES=16)
set(FLAGS_avx2 -DMAXMARGIN_VECTOR_BYTES=32 -mavx2 -mfma)
set(FLAGS_avx512 -DMAXMARGIN_VECTOR_BYTES=64 -mavx512f -mavx512dq -mavx512bw -mavx512vl
  -mavx512vnni -mfma)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # GCC 12 warns wrongly of std::optional, and of its own AVX-512 header.
  list(APPEND TUNING -Wno-maybe-uninitialized)
  list(APPEND FLAGS_avx512 -Wno-uninitialized)
  if(WIN32)
    # There GCC aligns the stack to 16 bytes only, and spills wider vectors as if it had not.
    list(APPEND TUNING -Wa,-muse-unaligned-vector-move)
  endif()
elseif(MSVC)
  message(FATAL_ERROR "maxmargin needs GCC's vector types. On Windows, build with Clang or MinGW.")
endif()

if(MAXMARGIN_SETS)
  set(INSTRUCTION_SETS ${MAXMARGIN_SETS})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  set(INSTRUCTION_SETS baseline avx2 avx512)
else()
  set(INSTRUCTION_SETS baseline)
endif()

function(add_native_module name)
  nanobind_add_module(${name} NOMINSIZE ${SYMBOLS} ${ARGN})
  target_include_directories(${name} PRIVATE native)
  target_compile_options(${name} PRIVATE -Wall -Wextra ${TUNING} -ffp-contract=fast -fno-math-errno)
  target_link_libraries(${name} PRIVATE Threads::Threads)
  install(TARGETS ${name} LIBRARY DESTINATION maxmargin/_native)
endfunction()

add_native_module(cpu native/cpu.cpp)

# One module per instruction set: within a single library the linker would merge inline functions
# across them, and wide instructions could reach a processor that lacks them.
foreach(family engine linear)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/${family}/*.cpp)
  foreach(set ${INSTRUCTION_SETS})
    add_native_module(${family}_${set} ${sources})
    target_compile_options(${family}_${set} PRIVATE ${FLAGS_${set}})
    target_compile_definitions(${family}_${set} PRIVATE MAXMARGIN_MODULE=${family}_${set})
  endforeach()
endforeach()

# Each of the engine's many files would spend seconds on the same headers.
if(NOT CMAKE_CROSSCOMPILING)
  foreach(set ${INSTRUCTION_SETS})
    target_precompile_headers(engine_${set} PRIVATE native/engine/bindings.hpp)
  endforeach()
endif()
