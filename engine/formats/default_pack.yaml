# The default wording. A user's pack overrides any of these keys; docs/formats.md lists the slots.
version: 1
protocol: auto

system: |
  You solve the user's task by calling functions, one step at a time.
  Read each result before you choose the next step, and keep your thoughts short.
  End by calling Finish: with give_answer and the whole answer, or with give_up_and_restart if this attempt cannot succeed.
  ${tools}
user: ${query}

function: Part of the tool "${tool}".
function_detail: " ${description}"
finish: End this attempt, with the final answer or by giving up. The user sees only the final answer.
final_answer: The whole answer for the user. Needed when return_type is give_answer.
give_up: Abandon this attempt. Call it only after the other tools have failed and the task cannot be done.

retry: |-
  Earlier attempts from this point failed. They began with these calls:
  ${calls}
  ${observation}Take a different next step.
retry_observation: |
  The last result before this point was: ${observation}
malformed: "Your reply could not be read: ${problem}. Reply again, with a call in the required format."
carry_on: Go on.
trimmed: (${count} earlier steps are left out to fit the context.)

rank_system: You compare two attempts at a task that is solved by calling functions.
rank: |-
  Task: ${task}

  Steps that both attempts share:
  ${shared}
  Attempt A continues:
  ${a}
  Attempt B continues:
  ${b}
  Which attempt is more likely to solve the task? Reply with one letter, A or B.

toolllama_note: |-
  Write each step in three lines:
  Thought: what to do next
  Action: the name of one function
  Action Input: its arguments as a JSON object
toolllama_note_line: null
toolllama_functions: "Functions: "
toolllama_indented: false

hermes_date: "Today is ${today}.\n"
hermes_system: |-
  ${system}
  These are the functions:
  <tools> ${functions} </tools>
  A call is a JSON object with this schema: {"type": "object", "properties": {"name": {"type": "string"}, "arguments": {"type": "object"}}, "required": ["name", "arguments"]}
  Put each call in its own tags, like this:
  <tool_call>
  {"name": "function_name", "arguments": {"parameter": "value"}}
  </tool_call>

native_tools: |-
  You can call these functions:
  <tools>
  ${functions}
  </tools>
  Write each call in this form:
  ${call}

xlam_format: |-
  Reply with one JSON object and nothing else:
  {"thought": "a short plan", "tool_calls": [{"name": "function_name", "arguments": {"parameter": "value"}}]}
  Leave the list empty if no function is needed.

examples: []
