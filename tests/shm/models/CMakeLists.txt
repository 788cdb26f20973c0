function(tensord_add_model name)
  add_test(NAME Models.${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${ARGN})
endfunction()

tensord_add_model(Lock.ThreeWriters lock A=20 B=10 C=10 DEATHS=2)
tensord_add_model(Lock.TwoWritersAndAReader lock A=10 B=10 C=1 DEATHS=2)
tensord_add_model(Lock.AWriterAndTwoReaders lock A=10 B=1 C=1 DEATHS=2)
tensord_add_model(Lock.EachTwice lock A=20 B=2 C=0 DEATHS=2)
tensord_add_model(Lock.ScatteredReaders lock A=10 B=1 C=1 DEATHS=1 SCATTERED)
tensord_add_model(Ring.TwoReceivers ring SENDERS=1 EACH=3 RECEIVERS=2 DEATHS=2 DROPS=0 PROBES=0)
tensord_add_model(Ring.TwoOfEach ring SENDERS=2 EACH=1 RECEIVERS=2 DEATHS=1 DROPS=0 PROBES=0)
tensord_add_model(Ring.EarlyProbes ring SENDERS=1 EACH=2 RECEIVERS=2 DEATHS=2 DROPS=0 PROBES=1)
tensord_add_model(Ring.Dropping ring SENDERS=1 EACH=4 RECEIVERS=1 DEATHS=2 DROPS=1 PROBES=1)
tensord_add_model(Ring.Pins ring SENDERS=2 EACH=1 RECEIVERS=1 DEATHS=1 DROPS=0 PROBES=0 PINS)

# Each takes out a step that looks needless.
tensord_add_model(Lock.Finds.RecoveryByStore lock A=10 B=10 C=10 DEATHS=1 BUG_RECOVERY_BY_STORE)
tensord_add_model(Lock.Finds.UnannouncedClaim lock A=10 B=1 C=0 DEATHS=0 BUG_UNANNOUNCED_CLAIM)
tensord_add_model(Lock.Finds.NoSecondLook lock A=20 B=2 C=0 DEATHS=0 BUG_NO_SECOND_LOOK)
foreach(bug INTERRUPTION_RELEASES LATE_MARK WRONG_RECORD)
  tensord_add_model(Lock.Finds.${bug} lock A=10 B=1 C=0 DEATHS=0 SCATTERED BUG_${bug})
endforeach()
foreach(bug ONE_LOOK NO_SECOND_CLOSE_CHECK NUMBER_READ_EARLY)
  tensord_add_model(Ring.Finds.${bug} ring SENDERS=1 EACH=2 RECEIVERS=2 DEATHS=1 DROPS=0 PROBES=1 BUG_${bug})
endforeach()
tensord_add_model(Ring.Finds.NO_SECOND_PIN_CHECK
  ring SENDERS=2 EACH=1 RECEIVERS=1 DEATHS=0 DROPS=0 PROBES=0 PINS BUG_NO_SECOND_PIN_CHECK)

tensord_add_model(Undo.ADyingRecoverer undo A=1 B=1 C=1 DEATHS=2)
tensord_add_model(Undo.EachTwice undo A=2 B=2 C=0 DEATHS=1)
foreach(bug BEGIN_WHILE_WRITING LATE_END NO_COMMIT_CHECK NO_MARKS ROLL_BACK_UNLOCKED SEAL_BEFORE_COPY
    TAKE_OVER_BY_STORE VERSION_BEFORE_SEAL WRITE_BEFORE_SEAL)
  tensord_add_model(Undo.Finds.${bug} undo A=1 B=1 C=1 DEATHS=1 BUG_${bug})
endforeach()
