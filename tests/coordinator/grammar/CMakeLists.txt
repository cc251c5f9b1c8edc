yoke_test(grammar_test USES yoke_grammar)
