/* The undo log of shm/undo/undo_log.h under the writer word of shm/lock/storage_lock.h, with a step for each
 * access to shared memory. The word's owner may die before any step, also while it rolls back for another.
 *
 * It checks that whoever gets the lock finds exactly the transactions that have raised the version, that the log
 * never looks damaged, and that no survivor waits for ever. A version counts from the store that anybody could see,
 * so one that is undone afterwards is an error too.
 *
 * Readers are left to lock.pml: here everyone takes the writer word, and may leave it without writing. Each record is of one
 * block. Two things keep the states few. A log means nothing under a new stamp or after a release, so both zero it,
 * which looks like damage to whoever reads it then. And values count from the last commit, as does the version: the
 * data is whole if it is zeros.
 *
 * Each of A, B and C is a process that makes so many transactions. Up to DEATHS of them die.
 */
#define PROCESSES 3
#define BLOCKS 2
#define WRITES 2 /* In one transaction, at most. */

#define WRITING 1
#define FAILED 2
#define OWNER(w) ((w) >> 2)

#define END 1
#define RESERVED 2
#define SAVED 3

#define GARBAGE 9

#define NEXT_VERSION 1
#define THIS_VERSION 2

byte word;
byte data[BLOCKS];

byte commit;
byte record_count;
bool marks[BLOCKS];
byte block_of[BLOCKS + 1];
byte seal[BLOCKS + 1];
byte saved[BLOCKS] = GARBAGE;

bool alive[PROCESSES + 1] = true; /* Session 0 is nobody, and never dies. */

inline forget_log() {
  d_step {
    commit = 0;
    record_count = 0;
    for (record : 0 .. BLOCKS - 1) {
      marks[record] = false; block_of[record] = 0; seal[record] = 0; saved[record] = GARBAGE
    };
    seal[BLOCKS] = 0;
    record = 0
  }
}

inline raise_version() {
  d_step {
    commit = (commit == NEXT_VERSION -> THIS_VERSION : 0);
    for (record : 0 .. BLOCKS - 1) { saved[record] = saved[record] != data[block_of[record]] };
    for (record : 0 .. BLOCKS - 1) { data[record] = 0 };
    record = 0
  }
}

inline roll_back() {
  record = 0;
  do
  :: seal[record] == END -> break
  :: seal[record] == RESERVED -> record++
  :: seal[record] == SAVED ->
     old = saved[record];
     atomic { data[block_of[record]] = old; old = 0; record++ }
  :: else -> assert(false) /* It would be torn. */
  od;
  record = 0
}

inline recover() {
  if
  :: !(seen & WRITING) -> atomic { word = (word == seen -> 0 : word) }
  :: else ->
     if
#if defined(BUG_TAKE_OVER_BY_STORE)
     :: word = me << 2 | (seen & 3);
#elif defined(BUG_ROLL_BACK_UNLOCKED)
     :: atomic { word == seen -> word = 0 };
#else
     :: atomic { word == seen -> word = me << 2 | (seen & 3) };
#endif
        if
#ifndef BUG_NO_COMMIT_CHECK
        :: commit == THIS_VERSION
#endif
        :: else -> roll_back()
        fi;
#ifndef BUG_ROLL_BACK_UNLOCKED
        atomic { word = 0; forget_log() }
#endif
     :: word != seen
     fi
  fi;
  seen = 0
}

inline begin_log() {
  forget_log(); /* A new stamp. */
  seal[0] = END
}

inline save() {
  if
#ifdef BUG_NO_MARKS
  :: record_count < BLOCKS ->
#else
  :: !marks[block] ->
#endif
     atomic { marks[block] = true; record = record_count };
#ifndef BUG_LATE_END
     seal[record + 1] = END;
#endif
     block_of[record] = block;
     seal[record] = RESERVED;
#ifdef BUG_LATE_END
     seal[record + 1] = END;
#endif
     record_count++;
     /* A large op begins before it fills its records. */
     if
     :: word = word | WRITING
     :: true
     fi;
#ifdef BUG_SEAL_BEFORE_COPY
     seal[record] = SAVED;
#endif
     saved[record] = data[block];
#ifdef BUG_WRITE_BEFORE_SEAL
     word = word | WRITING;
     data[block]++;
#endif
     atomic { seal[record] = SAVED; record = 0 }
  :: else
  fi
}

inline end_transaction() {
  if
  :: word & FAILED -> roll_back()
  :: else ->
#ifndef BUG_VERSION_BEFORE_SEAL
     commit = NEXT_VERSION;
#endif
     raise_version();
#ifdef BUG_VERSION_BEFORE_SEAL
     commit = THIS_VERSION
#endif
  fi
}

inline transaction() {
  do
  :: atomic { word == 0 -> word = me << 2 }; break
  :: atomic { !alive[OWNER(word)] -> seen = word }; recover()
  od;
  assert(data[0] == 0 && data[1] == 0);
#ifdef BUG_BEGIN_WHILE_WRITING
  word = word | WRITING;
#endif
  begin_log();
  do
  :: atomic { writes < WRITES -> writes++; select(block : 0 .. BLOCKS - 1) };
     save();
     word = word | WRITING;
     atomic { data[block]++; block = 0 }
  :: writes > 0 -> word = word | FAILED; break /* An exception. */
  :: break
  od;
  writes = 0;
  if
  :: word & WRITING -> end_transaction()
  :: else
  fi;
  atomic { assert(OWNER(word) == me); word = 0; forget_log() }
}

proctype user(byte me; byte left) {
  byte seen, record, block, old, writes;
  {
    do
    :: left == 0 -> break
    :: atomic { left > 0 -> left-- }; transaction()
    od
  } unless { atomic { !alive[me] -> seen = 0; record = 0; block = 0; old = 0; writes = 0; left = 0 } }
}

init {
  byte deaths;
  atomic { run user(1, A); run user(2, B); run user(3, C) };
end:
  do
  :: atomic { deaths < DEATHS && word != 0 && alive[OWNER(word)] -> alive[OWNER(word)] = false; deaths++ }
  od
}
