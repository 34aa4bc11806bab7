# Wraps an unmodified llama.cpp tree. The flags that decide bytes come from ../pins.toml.
cmake_minimum_required(VERSION 3.19)
project(samebits-llama C CXX)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
# A cross build makes no llama-server, so it need not find a second compiler for the server's resources.
set(HOST_CXX_COMPILER ${CMAKE_CXX_COMPILER})
add_subdirectory(${LLAMA_SOURCE} llama.cpp EXCLUDE_FROM_ALL)

# Each of some 200 model files spends its time on the same headers, so compile them in groups.
function(group_models target folder)
    file(GLOB core_sources ${folder}/*.cpp)
    file(GLOB model_sources ${folder}/models/*.cpp)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 40)
    set_source_files_properties(${core_sources} TARGET_DIRECTORY ${target} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    foreach(source IN LISTS model_sources)
        file(STRINGS ${source} local_names REGEX "^(static|namespace|struct|class|enum|using|#define) ")
        if(NOT local_names STREQUAL "")  # they could clash with another file's
            set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
        endif()
    endforeach()
endfunction()
group_models(llama ${LLAMA_SOURCE}/src)
group_models(mtmd ${LLAMA_SOURCE}/tools/mtmd)

# None of these targets does tensor arithmetic, which is all in ggml: optimising them only costs time.
foreach(target llama llama-common cpp-httplib mtmd server-context llama-server-impl)
    if(TARGET ${target})
        target_compile_options(${target} PRIVATE -O0)
    endif()
endforeach()
file(GLOB core_sources ${LLAMA_SOURCE}/src/*.cpp)
set_source_files_properties(${core_sources} TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O1)

# The server samples, renders and parses for every token or request. It gets optimised copies of those files,
# which the linker takes before the library's, so that the other programs do not wait for them.
foreach(name sampling peg-parser jinja/runtime jinja/string jinja/value)
    if(EXISTS ${LLAMA_SOURCE}/common/${name}.cpp)
        target_sources(llama-server PRIVATE ${LLAMA_SOURCE}/common/${name}.cpp)
    endif()
endforeach()
target_compile_options(llama-server PRIVATE -O1)

add_executable(samebits-logits logits.c)
target_link_libraries(samebits-logits PRIVATE llama)

# ggml's quantisers as libraries for ctypes: as pinned, and with each kind of contraction that others build with.
get_target_property(base_folder ggml-base SOURCE_DIR)
get_target_property(base_sources ggml-base SOURCES)
list(TRANSFORM base_sources PREPEND ${base_folder}/)
foreach(contraction off on fast)
    set(library quantiser-${contraction})
    add_library(${library} MODULE EXCLUDE_FROM_ALL ${base_sources})
    set_target_properties(${library} PROPERTIES
        PREFIX "" SUFFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
    target_include_directories(${library} PRIVATE $<TARGET_PROPERTY:ggml-base,INCLUDE_DIRECTORIES>)
    target_compile_definitions(${library} PRIVATE $<TARGET_PROPERTY:ggml-base,COMPILE_DEFINITIONS>)
    target_compile_features(${library} PRIVATE c_std_11 cxx_std_17)
    target_compile_options(${library} PRIVATE -ffp-contract=${contraction} $<$<COMPILE_LANGUAGE:CXX>:-O0>)
endforeach()
