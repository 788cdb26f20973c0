/* The lock of shm/lock/storage_lock.h, with a step for each access to shared memory. Any process may die
 * before any step, also while it recovers another's lock.
 *
 * It checks exclusion, that half-written data is never handed out as whole, that whole data is not torn
 * again by a slow recoverer, and that no survivor waits for ever.
 *
 * The wait line and the futexes are left out: they grant nothing, and every sleep ends by itself. So a
 * sleep is a guard here. Memory is sequentially consistent, as it is for the accesses that exclusion rests on.
 *
 * It knows one lock, and records by their index. That the code finds the same cells and records through every
 * mapping of a segment is for lock_set_test.cc and the chaos test to show.
 *
 * With SCATTERED, a reader may also use a scattered record.
 *
 * Each of A, B and C is a process: 21 writes twice and reads once, in any order. Up to DEATHS of them die.
 */
#define PROCESSES 3
#define RECORDS 2 /* Each is in a group of its own. */

#define WRITING 1
#define TORN 2
#define MENDED 4
#define OWNER(w) ((w) >> 3)
mtype = { any_lock, this_lock, scattered };

byte word;
byte groups;
byte marks; /* The cell's scattered_readers. */
byte owner[RECORDS];
mtype range[RECORDS] = any_lock;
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
     :: range[record] == any_lock -> other = 0
#endif
     :: range[record] == scattered -> other = (marks & (1 << record) -> other : 0)
     :: else
     fi;
     if
     :: other != 0 && alive[other] -> break
     :: other != 0 && !alive[other] -> atomic { owner[record] = (owner[record] == other -> 0 : owner[record]) }
     :: else
     fi;
     atomic { record++; other = 0 }
  od;
  seen = 0
}

inline unlock_write() {
  atomic { word = (word & MENDED -> 0 : word & TORN); tear_is_due = tear_is_due && word; record = 0; other = 0 }
}

inline write() {
  do
  :: atomic { OWNER(word) == 0 -> word = me << 3 | (word & TORN) };
     find_reader();
     if
     :: record == RECORDS -> break
     :: record < RECORDS -> unlock_write() /* And try again. */
     :: record < RECORDS -> goto unlock /* A timeout. */
     fi
  :: OWNER(word) != 0 -> await_no_writer()
  od;
  atomic {
    assert(writers == 0 && readers == 0);
    assert(word & TORN -> tear_is_due : !half_written);
    writers = 1 << me
  };
  word = word | WRITING;
  half_written = true;
  if
  :: half_written = false; word = word | MENDED /* All was overwritten. */
#ifdef BUG_INTERRUPTION_RELEASES
  :: true
#else
  :: atomic { word = word | TORN; tear_is_due = true } /* It is interrupted. */
#endif
  fi;
  writers = 0;
unlock:
  unlock_write()
}

/* Jumps to `reading` if no writer was there first. */
inline confirm_read() {
  do
#ifdef BUG_WRONG_RECORD
  :: groups = groups | (1 << (RECORDS - 1 - record));
#else
  :: groups = groups | (1 << record);
#endif
     if
     :: OWNER(word) != 0 -> break
     :: else
     fi;
#if defined(BUG_NO_SECOND_LOOK) || defined(BUG_WRONG_RECORD)
     goto reading
#else
     if
     :: groups & (1 << record) -> goto reading
     :: else
     fi
#endif
  od
}

inline release_record() {
#ifdef SCATTERED
  marks = (range[record] == scattered -> marks & ~(1 << record) : marks);
#endif
  range[record] = any_lock;
  atomic { owner[record] = 0; record = 0 }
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
     :: atomic { owner[record] == 0 -> owner[record] = me; other = 0 }
     :: else -> atomic { other = 0; record = 0 }; goto finished /* The table seems full. */
     fi;
     if
#ifdef SCATTERED
     :: range[record] = scattered;
        marks = marks & ~(1 << record);
#ifndef BUG_LATE_MARK
        marks = marks | (1 << record)
#endif
#endif
     /* After a clean release the range is any_lock, and this store may be late: up to the read itself. */
     :: range[record] = (range[record] == any_lock -> any_lock : this_lock)
     fi;
     confirm_read();
     release_record();
     await_no_writer()
  od;
reading:
#ifdef BUG_LATE_MARK
  marks = marks | (1 << record);
#endif
  atomic {
    assert(writers == 0);
    assert(word & TORN -> tear_is_due : !half_written);
    readers = readers | 1 << me
  };
  range[record] = (range[record] == any_lock -> this_lock : range[record]);
  readers = readers & ~(1 << me);
  release_record();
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
