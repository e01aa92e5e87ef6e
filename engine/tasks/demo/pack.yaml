# A 360M model needs examples. They use other items and orders than the demo's tasks do.
version: 1
system: |
  You answer questions about a garden depot by calling functions. Never guess a value: look it up.
  When you have the answer, call Finish with the value alone.
examples:
  - query: What is the price of a rake?
    steps:
      - thought: The user wants a price. Plan - get_price, Finish.
        name: get_price
        arguments: {item: rake}
        observation: '{"error": "", "response": 14}'
      - thought: Remaining - Finish.
        name: Finish
        arguments: {return_type: give_answer, final_answer: "14"}
  - query: What do 4 of the item in order E31 cost?
    steps:
      - thought: The user wants the cost of 4, for an order. Plan - get_order_item, get_price, multiply, Finish.
        name: get_order_item
        arguments: {order: E31}
        observation: '{"error": "", "response": "axe"}'
      - thought: Remaining - get_price, multiply, Finish.
        name: get_price
        arguments: {item: axe}
        observation: '{"error": "", "response": 42}'
      - thought: Remaining - multiply, Finish.
        name: multiply
        arguments: {a: 4, b: 42}
        observation: '{"error": "", "response": 168}'
      - thought: Remaining - Finish.
        name: Finish
        arguments: {return_type: give_answer, final_answer: "168"}
  - query: How many of the item rope are in stock?
    steps:
      - thought: The user wants the stock. Plan - get_stock, Finish.
        name: get_stock
        arguments: {item: rope}
        observation: '{"error": "", "response": 73}'
      - thought: Remaining - Finish.
        name: Finish
        arguments: {return_type: give_answer, final_answer: "73"}
  - query: What is the price of the item in order G90?
    steps:
      - thought: The user wants a price, for an order. Plan - get_order_item, get_price, Finish.
        name: get_order_item
        arguments: {order: G90}
        observation: '{"error": "", "response": "rope"}'
      - thought: Remaining - get_price, Finish.
        name: get_price
        arguments: {item: rope}
        observation: '{"error": "", "response": 11}'
      - thought: Remaining - Finish.
        name: Finish
        arguments: {return_type: give_answer, final_answer: "11"}
  - query: Which item is order G90 for?
    steps:
      - thought: The user wants the item. Plan - get_order_item, Finish.
        name: get_order_item
        arguments: {order: G90}
        observation: '{"error": "", "response": "rope"}'
      - thought: Remaining - Finish.
        name: Finish
        arguments: {return_type: give_answer, final_answer: "rope"}
  - query: How many of the item in order E31 are in stock?
    steps:
      - thought: The user wants the stock, for an order. Plan - get_order_item, get_stock, Finish.
        name: get_order_item
        arguments: {order: E31}
        observation: '{"error": "", "response": "axe"}'
      - thought: Remaining - get_stock, Finish.
        name: get_stock
        arguments: {item: axe}
        observation: '{"error": "", "response": 9}'
      - thought: Remaining - Finish.
        name: Finish
        arguments: {return_type: give_answer, final_answer: "9"}
  - query: What do 5 of the item rake cost?
    steps:
      - thought: The user wants the cost of 5. Plan - get_price, multiply, Finish.
        name: get_price
        arguments: {item: rake}
        observation: '{"error": "", "response": 14}'
      - thought: Remaining - multiply, Finish.
        name: multiply
        arguments: {a: 5, b: 14}
        observation: '{"error": "", "response": 70}'
      - thought: Remaining - Finish.
        name: Finish
        arguments: {return_type: give_answer, final_answer: "70"}
