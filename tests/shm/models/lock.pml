/* The lock of shm/lock/storage_lock.cc, with a step for each access to shared memory. Any process may die before
 * any step, also while it recovers another's lock.
 *
 * It checks exclusion, that half-written data is never handed out as whole, that whole data is not torn
 * again by a slow recoverer, and that no survivor waits for ever.
 *
 * The wait line and the futexes are left out: they grant nothing, and every sleep ends by itself. So a
 * sleep is a guard here. Memory is sequentially consistent, as it is for the accesses that exclusion rests on.
 *
 * Each of A, B and C is a process: 21 writes twice and reads once, in any order. Up to DEATHS of them die.
 */
#define PROCESSES 3
#define RECORDS 2 /* Each is in a group of its own. */

#define WRITING 1
#define TORN 2
#define OWNER(w) ((w) >> 2)
mtype = { any_slot, this_slot, no_slot };

byte word;
byte groups;
byte owner[RECORDS];
mtype range[RECORDS] = any_slot;
bool alive[PROCESSES + 1] = true; /* Session 0 is nobody, and never dies. */

/* These only watch. */
byte writers;
byte readers;
bool half_written;
bool tear_is_due;

inline reap_writer() {
  seen = word;
  if
  :: !alive[OWNER(seen)] ->
     other = OWNER(seen);
     do
#ifdef BUG_RECOVERY_BY_STORE
     :: true -> word = (seen & 3 -> TORN : 0); break
#else
     :: atomic { OWNER(seen) == other && word == seen -> word = (seen & 3 -> TORN : 0) }; break
     :: atomic { OWNER(seen) == other && word != seen -> seen = word }
     :: OWNER(seen) != other -> break
#endif
     od
  :: else
  fi;
  atomic { seen = 0; other = 0 }
}

inline await_no_writer() {
  OWNER(word) == 0 || !alive[OWNER(word)];
  reap_writer()
}

/* Leaves `record` at one that a living reader has, or at RECORDS. */
inline find_reader() {
  seen = groups;
  record = 0;
  do
  :: record == RECORDS -> groups = groups & ~seen; break
  :: record < RECORDS && !(seen & (1 << record)) -> record++
  :: record < RECORDS && (seen & (1 << record)) ->
     other = owner[record];
     if
#ifdef BUG_UNANNOUNCED_CLAIM
     :: other != 0 && range[record] == this_slot ->
#else
     :: other != 0 && range[record] != no_slot ->
#endif
        if
        :: alive[other] -> break
        :: else -> atomic { owner[record] = (owner[record] == other -> 0 : owner[record]) }
        fi
     :: else
     fi;
     atomic { record++; other = 0 }
  od;
  seen = 0
}

inline write() {
  do
  :: atomic { OWNER(word) == 0 -> word = me << 2 | (word & TORN) }; break
  :: OWNER(word) != 0 -> await_no_writer()
  od;
  do
  :: find_reader();
     if
     :: record == RECORDS -> break
     :: record < RECORDS -> owner[record] != other || range[record] == no_slot || !alive[other]
     :: record < RECORDS -> goto unlock /* A timeout. */
     fi
  od;
  atomic {
    assert(writers == 0 && readers == 0);
    assert(word & TORN -> tear_is_due : !half_written);
    writers = 1 << me
  };
  word = word | WRITING;
  half_written = true;
  half_written = false;
  atomic { word = word & ~TORN; tear_is_due = false }; /* All was overwritten. */
  writers = 0;
unlock:
  atomic { word = word & TORN; record = 0; other = 0 }
}

/* Jumps to `reading` if no writer was there first. */
inline confirm_read() {
  do
  :: groups = groups | (1 << record);
     if
     :: OWNER(word) != 0 -> break
     :: else
     fi;
#ifdef BUG_NO_SECOND_LOOK
     goto reading
#else
     if
     :: groups & (1 << record) -> goto reading
     :: else
     fi
#endif
  od
}

inline read() {
  do
  :: select(record : 0 .. RECORDS - 1);
     other = owner[record];
     if
     :: !alive[other] -> atomic { owner[record] = (owner[record] == other -> 0 : owner[record]) }
     :: else
     fi;
     if
     :: atomic { owner[record] == 0 -> owner[record] = me; other = 0 }; break
     :: else -> atomic { other = 0; record = 0 }; goto finished /* The table seems full. */
     fi
  od;
  /* After a clean release the range is any_slot, and this store may be late: up to the read itself. */
  if
  :: range[record] != any_slot -> range[record] = this_slot
  :: else
  fi;
  do
  :: confirm_read();
     range[record] = no_slot;
     await_no_writer();
     range[record] = this_slot
  od;
reading:
  atomic {
    assert(writers == 0);
    assert(word & TORN -> tear_is_due : !half_written);
    readers = readers | 1 << me
  };
  range[record] = this_slot;
  readers = readers & ~(1 << me);
  range[record] = any_slot;
  atomic { owner[record] = 0; record = 0 };
finished:
  skip
}

proctype user(byte me; byte writes; byte reads) {
  byte seen, other, record;
  {
    do
    :: writes + reads == 0 -> break
    :: atomic { writes > 0 -> writes-- }; write()
    :: atomic { reads > 0 -> reads-- }; read()
    od
  } unless { atomic { !alive[me] -> seen = 0; other = 0; record = 0; writes = 0; reads = 0 } }
}

init {
  byte victim, deaths;
  atomic { run user(1, A / 10, A % 10); run user(2, B / 10, B % 10); run user(3, C / 10, C % 10) };
  do
  :: atomic {
       deaths < DEATHS ->
       select(victim : 1 .. PROCESSES);
       tear_is_due = tear_is_due || OWNER(word) == victim && (word & WRITING);
       alive[victim] = false;
       writers = writers & ~(1 << victim);
       readers = readers & ~(1 << victim);
       victim = 0;
       deaths++
     }
  :: break
  od
}
