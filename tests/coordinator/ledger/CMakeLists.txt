yoke_test(ledger_test USES yoke_engine)
target_sources(ledger_test PRIVATE ../scheduler/fake_ranks.cc)
