/* The channel of shm/channel/ring.cc, with a step for each access to shared memory. Any process may die before any
 * step, also while it recovers another's slot, and the channel may be closed at any moment.
 *
 * It checks that nothing half-written or uncommitted is received, that a message comes twice only if marked,
 * that a sender's order holds, that Closed means all was consumed or dropped, and that no survivor waits for
 * ever. A sleep is a guard here, since every real one ends by itself.
 *
 * SENDERS send EACH to RECEIVERS, and up to DEATHS of them die. DROPS is drop_oldest. With PROBES, receivers
 * also probe the living, as real ones do; that hides a wait for ever, so some runs go without. With PINS, a
 * receiver keeps a view for a while after it frees a slot, and that view must not change.
 */
#define SLOTS 2
#define MESSAGES (SENDERS * EACH)

#define FREE 0
#define FILLING 1
#define READY 2
#define HELD 3
#define REDELIVERED 4
#define STATE(w) ((w) & 3)
#define VALUE(w) ((w) >> 3)
#define NONE 255

#define ANY(test) (test(word[0]) || test(word[1]))
#define IS_FREE(w) (STATE(w) == FREE)
#define IS_TAKEN(w) (STATE(w) != FREE)
#define IS_READY(w) (STATE(w) == READY)
#define IS_ORPHAN(w) ((STATE(w) == FILLING || STATE(w) == HELD) && !alive[VALUE(w)])

byte word[SLOTS];
byte sequence[SLOTS];
byte payload[SLOTS] = NONE;
byte next_sequence;
bool closed;
#ifdef PINS
byte pin[SLOTS]; /* Whose view shows the slot. */
#define IS_PINNED(s) (pin[s] != 0 && alive[pin[s]])
#else
#define IS_PINNED(s) false
#endif
#define IS_USABLE(s) (IS_FREE(word[s]) && !IS_PINNED(s))
bool alive[SENDERS + RECEIVERS + 1] = true;

/* These only watch. The first three have a bit for each message. */
byte committed;
byte taken;
byte gone; /* Consumed or dropped. */
byte number_of[MESSAGES];
bool reported_closed;

inline reap() {
  for (i : 0 .. SLOTS - 1) {
    seen = word[i];
#ifdef BUG_NUMBER_READ_EARLY
    value = sequence[i];
#endif
    if
    :: IS_ORPHAN(seen) ->
#ifndef BUG_NUMBER_READ_EARLY
       value = sequence[i];
#endif
       d_step {
         if
         :: word[i] == seen -> word[i] = (STATE(seen) == HELD -> value << 3 | REDELIVERED | READY : FREE)
         :: else
         fi
       }
    :: else
    fi;
    d_step { seen = 0; value = 0 }
  };
  i = 0
}

inline look(end) {
  do
  :: d_step {
       i < end ->
       if
       :: IS_READY(word[i]) && word[i] < seen -> seen = word[i]; slot = i
       :: else
       fi;
       i++
     }
  :: d_step { i >= end -> i = 0 }; break
  od
}

/* Leaves the word in `seen`, or NONE. */
inline oldest_ready() {
  d_step { seen = NONE; slot = 0 };
  look(SLOTS);
#ifndef BUG_ONE_LOOK
  value = slot;
  look(value);
  value = 0
#endif
}

proctype sender(byte me) {
  byte i, seen, value, slot, sent;
  {
    do
    :: sent == EACH || closed -> break
    :: else ->
       slot = 0;
       do
#ifdef PINS
       :: slot < SLOTS && IS_USABLE(slot) ->
          if
          :: atomic { IS_FREE(word[slot]) -> word[slot] = me << 3 | FILLING }
          :: IS_TAKEN(word[slot]) -> goto again
          fi;
#ifndef BUG_NO_SECOND_PIN_CHECK
          if
          :: IS_PINNED(slot) -> word[slot] = FREE; goto again
          :: else
          fi;
#endif
#else
       :: atomic { slot < SLOTS && IS_FREE(word[slot]) -> word[slot] = me << 3 | FILLING };
#endif
#ifndef BUG_NO_SECOND_CLOSE_CHECK
          if
          :: closed -> word[slot] = FREE; goto again
          :: else
          fi;
#endif
          break
       :: atomic { slot < SLOTS && !IS_USABLE(slot) -> slot++ }
       :: slot == SLOTS ->
#if DROPS
          oldest_ready();
          if
          :: atomic {
               seen != NONE && word[slot] == seen ->
               word[slot] = me << 3 | FILLING;
               gone = gone | 1 << payload[slot];
               taken = taken | 1 << payload[slot];
               seen = 0
             };
             break
          :: else -> seen = 0
          fi;
#endif
          closed || IS_USABLE(0) || IS_USABLE(1) || ANY(IS_ORPHAN) || DROPS && ANY(IS_READY);
          reap();
          goto again
       od;
#define MESSAGE ((me - 1) * EACH + sent)
       payload[slot] = NONE;
       payload[slot] = MESSAGE;
       d_step { number_of[MESSAGE] = next_sequence; next_sequence++ };
       sequence[slot] = number_of[MESSAGE];
       d_step {
         assert(!reported_closed);
         word[slot] = number_of[MESSAGE] << 3 | READY;
         committed = committed | 1 << MESSAGE;
         sent++
       };
again: slot = 0
    od
  } unless { d_step { !alive[me] -> i = 0; seen = 0; value = 0; slot = 0; sent = 0 } }
}

proctype receiver(byte me) {
  byte i, seen, value, slot;
  {
    do
    :: oldest_ready();
       if
       :: atomic {
            seen != NONE && word[slot] == seen ->
            word[slot] = me << 3 | HELD;
            value = payload[slot];
            assert(value != NONE && (committed & 1 << value) && number_of[value] == VALUE(seen));
            assert(!(taken & 1 << value) || (seen & REDELIVERED));
            assert(value % EACH == 0 || (taken & 1 << (value - 1)));
            taken = taken | 1 << value;
            seen = 0
          };
#ifdef PINS
          d_step { pin[slot] = me; gone = gone | 1 << value };
          word[slot] = FREE;
          d_step { assert(payload[slot] == value); pin[slot] = 0; value = 0; slot = 0 }
#else
          d_step { assert(payload[slot] == value); gone = gone | 1 << value; value = 0 };
          d_step { word[slot] = FREE; slot = 0 }
#endif
       :: seen != NONE && word[slot] != seen
       :: seen == NONE ->
          if
          :: closed ->
             do
             :: d_step { i < SLOTS && IS_FREE(word[i]) -> i++ }
             :: else -> break
             od;
             if
             :: d_step { i == SLOTS -> assert((committed & ~gone) == 0); reported_closed = true }; break
             :: else -> i = 0
             fi
          :: else
          fi;
          if
          :: ANY(IS_READY) || closed && !ANY(IS_TAKEN)
          :: ANY(IS_ORPHAN) -> reap()
          :: ANY(IS_TAKEN) && PROBES -> reap() /* The owner still lives, but may die meanwhile. */
          fi
       fi
    od
  } unless { d_step { !alive[me] -> i = 0; seen = 0; value = 0; slot = 0 } }
}

init {
  byte p, deaths;
  atomic {
    for (p : 1 .. SENDERS) { run sender(p) };
    for (p : SENDERS + 1 .. SENDERS + RECEIVERS) { run receiver(p) };
    p = 0
  };
  do
  :: atomic { deaths < DEATHS -> select(p : 1 .. SENDERS + RECEIVERS); alive[p] = false; p = 0; deaths++ }
  :: d_step { !closed -> closed = true }
  :: closed -> break
  od
}
