# test_hub.py runs this against a mock hub, and beside huggingface_hub.
add_executable(hub_probe main.cc)
target_link_libraries(hub_probe PRIVATE yoke_hub)
