yoke_test(chat_test USES yoke_chat)
