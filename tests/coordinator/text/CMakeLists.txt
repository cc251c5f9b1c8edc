yoke_test(text_test USES yoke_text)

# The Python tests beside this compare Yoke with Jinja2 and Tokenizers through this program.
add_executable(text_probe main.cc)
target_link_libraries(text_probe PRIVATE yoke_chat)
